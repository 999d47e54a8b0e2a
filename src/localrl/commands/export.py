"""`localrl export`: builds from a run or from any LoRA adapter."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localrl import console
from localrl.data.conversations import Conversation, from_run
from localrl.data.corpus import Corpus
from localrl.errors import InputError
from localrl.export import manifest as manifest
from localrl.export.plan import ExportPlan
from localrl.files import digest, require_claimable
from localrl.harness.experience import Experience
from localrl.models.base_weights import require_own_base
from localrl.models.source import adapter_settings, capped_length, is_adapter, trained_with
from localrl.recipe.loading import is_overridden, key_of, resolve
from localrl.recipe.paths import is_hub_data
from localrl.recipe.schema import Recipe
from localrl.recipe.stages import NO_TRAINING, POLICY_STAGES, TITLES
from localrl.runs.folder import RunFolder
from localrl.runtime.loading import Runtime
from localrl.runtime.targets import Target, named_recipe, require_quantized_base, resolve_target

if TYPE_CHECKING:
    from localrl.export.source import ExportSource


def export_target(
    target: str, overrides: Sequence[str], out: Path | None, recipe_name: str | None, check_only: bool
) -> dict[str, Any]:
    found = resolve_target(target)
    path, run = found.path, found.run
    if run and recipe_name:
        raise InputError(f"{target} has its run's recipe, so --recipe does not apply. Change it with key=value.")
    adapter = _newest_adapter(run, found.recipe() or {}) if run and found.kind == "run" else path
    if not is_adapter(adapter):
        raise InputError(f"{target} is neither a run folder nor a PEFT adapter folder.")
    recipe = _recipe(adapter, run, recipe_name, overrides)
    if not recipe.export:
        raise InputError("export=null leaves nothing to export.")
    conversations = Corpus(recipe.sft)
    is_checkpoint = run and path.parent.name == "checkpoints"  # The run will delete it.
    folder = out or (path.parents[1] / f"export-{path.name}" if is_checkpoint else path / "export")
    place = require_claimable(folder, manifest.NAME, "export")
    chosen = any(key_of(override) in ("export", "export.to") for override in overrides)
    plan = ExportPlan(recipe.export, () if chosen else manifest.Manifest(place).presets())

    with Runtime(recipe) as runtime:
        source = export_source(runtime, adapter, run, runtime.experience, conversations)
        if recipe.sft and is_overridden(overrides, "sft"):
            source.prompts_from = [digest(Path(name)) if Path(name).exists() else name for name in recipe.sft.data]
        is_known = run or recipe_name or "thinking" in recipe.agent.model_fields_set
        source.thinks = not is_known and source.chat.renders_reasoning
        source.recipe_name = str(run.path) if run else recipe_name
        if repository := plan.repository:
            repository.require_model(source.identity)
        from localrl.export.exporter import export

        return export(source, plan, folder, check_only)


def export_source(
    runtime: Runtime, adapter: Path, run: RunFolder | None, experience: Experience, data: Iterable[Conversation]
) -> "ExportSource":
    from localrl.export.source import ExportSource

    recipe, engine = runtime.recipe, runtime.engine if runtime.env else None

    def conversations() -> Iterator[Conversation]:
        played = from_run(run, stage, engine.spec) if run and engine else ()
        return (one for pair in zip_longest(data, played) for one in pair if one)

    require_own_base(adapter, recipe.model.name)
    model = recipe.model.model_copy(update=(trained_with(adapter) if run else {}) | {"adapter": str(adapter)})
    recipe = recipe.model_copy(update={"model": model})
    source = ExportSource(recipe, runtime.chat, conversations, engine=engine, experience=experience)
    stage = next((name for name in run.trained_stages() if run.adapter(name) == adapter), "") if run else ""
    if run and stage:
        source.stage, source.reference, source.scores = stage, run.reference(stage), run.summary().eval
    return source


def _newest_adapter(run: RunFolder, raw: dict[str, Any]) -> Path:
    stages = run.trained_stages()
    if not stages and raw["model"].get("adapter") and not any(map(raw.get, POLICY_STAGES)):
        return Path(raw["model"]["adapter"])
    if not stages:
        raise InputError(f"{run.path} has finished no training yet. Resume it, or name one of its checkpoints.")
    if stages == run.undone_stages() and not raw["model"].get("adapter"):
        raise InputError(f"No training in {run.path} did better than its base, so there is nothing to export.")
    if left := [stage for stage in POLICY_STAGES if raw.get(stage) and stage not in stages]:
        console.warn(f"{TITLES[left[0]]} has not finished, so this exports the {TITLES[stages[-1]]} adapter.")
    return run.adapter(stages[-1])


def _recipe(adapter: Path, run: RunFolder | None, recipe_name: str | None, overrides: Sequence[str]) -> Recipe:
    raw = named_recipe(recipe_name) if recipe_name else {}
    if run:
        raw = Target(str(adapter if run.path in adapter.parents else run.path)).recipe() or {}
    own = trained_with(adapter) | {"adapter": str(adapter)} if run else adapter_settings(adapter)
    sft = raw.get("sft") or {} if run else {}
    data = [source for source in sft.get("data", []) if Path(source).exists() or is_hub_data(source)]
    raw |= NO_TRAINING | {"model": (raw.get("model") or {}) | own, "serve": None}
    raw["sft"] = {"data": data, "skip_bad_rows": sft.get("skip_bad_rows", False)} if data else None
    # Nothing is published unless this command asks for it.
    raw["export"] = (raw.get("export") or {}) | {"ollama_name": None, "hub_repo": None, "allow_public": False}
    if not run and "quantization" not in trained_with(adapter):
        del raw["model"]["quantization"]
    recipe = resolve(raw, overrides)
    changes: dict[str, Any] = {}
    if not run and "quantization" not in recipe.model.model_fields_set:
        require_quantized_base(adapter, recipe.model.name)
        changes["quantization"] = "none"
    if "max_length" not in raw["model"]:
        changes["max_length"] = capped_length(recipe.model.name, recipe.model.max_length)
    return recipe.model_copy(update={"model": recipe.model.model_copy(update=changes)})
