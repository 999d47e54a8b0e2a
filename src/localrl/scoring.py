"""`localrl eval`: scores a run, an adapter or a model, and writes nothing."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.models.source import is_merged, read_adapter_config
from localrl.recipe.loading import read_raw, resolve
from localrl.recipe.lookup import find
from localrl.runs.folder import RunFolder
from localrl.workbench import Workbench


def score_target(target: str, overrides: Sequence[str], recipe_name: str | None) -> dict[str, Any]:
    path = Path(target).expanduser().resolve()
    if path.is_file():
        raise InputError(f"{target} is a file. Name a run folder, an adapter folder or a model.")
    run = _run_of(path)
    if run and recipe_name:
        raise InputError(f"{target} has its run's recipe, so --recipe does not apply. Change it with key=value.")

    raw = read_raw(run.recipe if run else find("recipes", recipe_name or "quickstart"))
    raw |= {"sft": None, "grpo": None, "export": None, "eval": raw.get("eval") or {}}
    trained = {stage: run.adapter(stage) for stage in run.trained_stages()} if run else {}
    if run and trained:
        raw["harness"]["experience_file"] = str(run.experience(list(trained)[-1]))
    if path in trained.values():
        raw["eval"]["models"] = [path.parent.name]
    elif not run or path != run.path:
        raw["model"] = (raw.get("model") or {}) | _model_settings(target, path)
        raw["eval"]["models"] = ["start" if raw["model"]["adapter"] else "base"]
        trained = {}

    with closing(Workbench(resolve(raw, overrides))) as bench:
        models = bench.models_to_score(trained)
        scores = {name: bench.score(name, adapter, bench.experience)[0] for name, adapter in models.items()}
    return {"merged": scores["base"]} if is_merged(path) else scores


def _run_of(path: Path) -> RunFolder | None:
    """The run at `path`, or the one that `path` is an adapter or the merged model of."""
    if RunFolder(path).exists():
        return RunFolder(path)
    run = RunFolder(path.parent.parent)
    return run if run.exists() and path in (run.merged, *map(run.adapter, run.trained_stages())) else None


def _model_settings(target: str, path: Path) -> dict[str, Any]:
    if (path / "adapter_config.json").is_file():
        return {"name": read_adapter_config(path).get("base_model_name_or_path"), "adapter": str(path)}
    return {"name": target, "adapter": None} | ({"quantization": "none"} if is_merged(path) else {})
