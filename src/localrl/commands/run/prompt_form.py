"""Settles, before any training, whether a run sees its prompts as Ollama will show them."""

from localrl.export.presets import load_presets
from localrl.recipe.schema import Recipe
from localrl.recipe.stages import POLICY_STAGES
from localrl.runs.folder import RunFolder
from localrl.runtime.targets import Target


def builds_for_ollama(recipe: Recipe) -> bool:
    """With localrl's own template. One of the user's may order things otherwise."""
    presets = load_presets(recipe.export) if recipe.export else []
    return any(preset.format == "ollama" and preset.template is None for preset in presets)


def _start_has_ollama_form(recipe: Recipe) -> bool:
    run = Target(recipe.model.adapter).run if recipe.model.adapter else None
    return bool(run and run.settings_in_training().get("agent.ollama_form"))


def with_prompt_form(recipe: Recipe, data_uses_tools: bool, folder: RunFolder | None = None) -> Recipe:
    """Fills in `agent.ollama_form`. A run that has begun to train keeps its own, whatever it now exports."""
    if recipe.agent.ollama_form is not None:
        return recipe
    if folder and (begun := folder.settings_in_training()):
        chosen = begun.get("agent.ollama_form")
    elif _start_has_ollama_form(recipe):
        chosen = True
    else:
        is_own_agent = recipe.env is not None and recipe.env.name == "agent"
        wanted = builds_for_ollama(recipe) if recipe.export else is_own_agent
        has_tools = data_uses_tools or recipe.agent.actions == "tools"
        chosen = (wanted and has_tools and any(getattr(recipe, stage) for stage in POLICY_STAGES)) or None
    return recipe.model_copy(update={"agent": recipe.agent.model_copy(update={"ollama_form": chosen})})
