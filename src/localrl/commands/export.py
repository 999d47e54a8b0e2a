"""`localrl export`: builds from a run or from any LoRA adapter."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from localrl import console
from localrl.data.corpus import Corpus
from localrl.errors import InputError
from localrl.export import manifest as manifest
from localrl.export.plan import ExportPlan
from localrl.files import digest, require_claimable
from localrl.models.source import adapter_settings, capped_length, is_adapter, trained_with
from localrl.recipe.loading import resolve
from localrl.recipe.paths import is_hub_data
from localrl.recipe.schema import Recipe
from localrl.recipe.stages import NO_TRAINING, POLICY_STAGES, TITLES
from localrl.runs.folder import RunFolder
from localrl.runtime.eval_models import require_quantized_base
from localrl.runtime.targets import best_of, named_recipe, recipe_around, run_around
from localrl.runtime.workbench import Workbench


def export_target(
    target: str, overrides: Sequence[str], out: Path | None, recipe_name: str | None, check_only: bool
) -> dict[str, Any]:
    path = best_of(Path(target).expanduser().resolve())
    run = run_around(path)
    if run and recipe_name:
        raise InputError(f"{target} has its run's recipe, so --recipe does not apply. Change it with key=value.")
    adapter = _newest_adapter(run) if run and path == run.path else path
    if not is_adapter(adapter):
        raise InputError(f"{target} is neither a run folder nor a PEFT adapter folder.")
    recipe = _recipe(adapter, run, recipe_name, overrides)
    assert recipe.export
    conversations = Corpus(recipe.sft)
    is_checkpoint = run and path.parent.name == "checkpoints"  # The run will delete it.
    folder = out or (path.parents[1] / f"export-{path.name}" if is_checkpoint else path / "export")
    place = require_claimable(folder, manifest.NAME, "export")
    chosen = any(override.partition("=")[0].strip() in ("export", "export.to") for override in overrides)
    plan = ExportPlan(recipe.export, () if chosen else manifest.Manifest(place).presets())

    with closing(Workbench(recipe)) as bench:
        subject = bench.subject(adapter, run, bench.experience, conversations)
        if recipe.sft and any(override.strip().startswith("sft") for override in overrides):
            subject.prompts_from = [digest(Path(name)) if Path(name).exists() else name for name in recipe.sft.data]
        is_known = run or recipe_name or "thinking" in recipe.agent.model_fields_set
        subject.thinks = not is_known and subject.chat.renders_reasoning
        subject.recipe_name = str(run.path) if run else recipe_name
        if repository := plan.repository:
            repository.require_model(subject.identity)
        from localrl.export.exporter import export

        return export(subject, plan, folder, check_only)


def _newest_adapter(run: RunFolder) -> Path:
    stages, raw = run.trained_stages(), recipe_around(run.path) or {}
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
        raw = recipe_around(adapter if run.path in adapter.parents else run.path) or {}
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
    if not recipe.export:
        raise InputError("export=null leaves nothing to export.")
    changes: dict[str, Any] = {}
    if not run and "quantization" not in recipe.model.model_fields_set:
        require_quantized_base(adapter, recipe.model.name)
        changes["quantization"] = "none"
    if "max_length" not in raw["model"]:
        changes["max_length"] = capped_length(recipe.model.name, recipe.model.max_length)
    return recipe.model_copy(update={"model": recipe.model.model_copy(update=changes)})
