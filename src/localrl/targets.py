"""Finds the recipe that belongs to what a command is pointed at."""

from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.files import read_json
from localrl.recipe.loading import read_raw
from localrl.recipe.lookup import find
from localrl.runs.folder import RunFolder

ROUNDS, ROUNDS_FORMAT = "improve.json", 1
_DEEPEST = 5
"""As in RUN/sft/adapter/export/gguf/FILE."""
_HARNESS = Path("harness", "recipe.yaml")


def best_of(path: Path) -> Path:
    """The run of the best model, if `path` is a folder of `localrl improve`."""
    if not (path / ROUNDS).is_file():
        return path
    if (best := read_json(path / ROUNDS, ROUNDS_FORMAT).get("best")) is None:
        raise InputError(f"{path} has no model yet. Resume it first.")
    return path / str(best)


def run_around(path: Path) -> RunFolder | None:
    return next((RunFolder(folder) for folder in _upward(path) if RunFolder(folder).exists()), None)


def recipe_around(path: Path) -> dict[str, Any] | None:
    """That of the run that `path` is in, with its final experience, or else the one that an export carries."""
    if run := run_around(path):
        raw = read_raw(run.recipe)
        for stage in run.trained_stages()[-1:]:
            raw["harness"]["experience_file"] = str(run.experience(stage).absolute())
        return raw
    return next((read_raw(folder / _HARNESS) for folder in _upward(path) if (folder / _HARNESS).is_file()), None)


def verifier_around(name: str | Path) -> Path | None:
    run = run_around(best_of(Path(name).expanduser().resolve()))
    return run.adapter("verifier") if run and run.adapter("verifier").is_dir() else None


def named_recipe(name: str) -> dict[str, Any]:
    """A recipe, or that of a run or an export."""
    path = best_of(Path(name).expanduser().resolve())
    is_ours = RunFolder(path).exists() or (path / _HARNESS).is_file()
    return (recipe_around(path) if is_ours else None) or read_raw(find("recipes", name))


def _upward(path: Path) -> list[Path]:
    return [path, *path.parents[:_DEEPEST]] if path.exists() else []
