"""`localrl eval`: scores a run, an adapter or a model, and writes nothing."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.models.source import read_adapter_config
from localrl.recipe.loading import read_raw, resolve
from localrl.recipe.lookup import find
from localrl.runs.folder import RunFolder
from localrl.workbench import Workbench


def score_target(target: str, overrides: Sequence[str], recipe_name: str | None) -> dict[str, Any]:
    path = Path(target).expanduser().resolve()
    if path.is_file():
        raise InputError(f"{target} is a file. Name a run folder, an adapter folder or a model.")
    is_adapter = (path / "adapter_config.json").is_file()
    run = RunFolder(path.parents[1] if is_adapter and len(path.parents) > 1 else path)
    in_run = run.exists() and (not is_adapter or path in map(run.adapter, run.trained_stages()))
    if in_run and recipe_name:
        raise InputError(f"{target} has its own recipe, so --recipe does not apply. Change it with key=value.")

    raw = read_raw(run.recipe if in_run else find("recipes", recipe_name or "quickstart"))
    raw |= {"sft": None, "grpo": None, "export": None, "eval": raw.get("eval") or {}}
    if in_run:
        if stages := run.trained_stages():
            raw["harness"]["experience_file"] = str(run.experience(stages[-1]))
        if is_adapter:
            raw["eval"]["models"] = [path.parent.name]
    else:
        name = read_adapter_config(path).get("base_model_name_or_path") if is_adapter else target
        raw["model"] = {**raw.get("model", {}), "name": name, "adapter": str(path) if is_adapter else None}
        raw["eval"]["models"] = ["start" if is_adapter else "base"]

    with closing(Workbench(resolve(raw, overrides))) as bench:
        models = bench.models_to_score({stage: run.adapter(stage) for stage in run.trained_stages()} if in_run else {})
        return {name: bench.score(name, adapter, bench.experience)[0] for name, adapter in models.items()}
