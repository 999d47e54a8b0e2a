"""Finds the recipe that belongs to what a command is pointed at.

A recipe can name code to run, addresses to call and keys to send. So only a recipe file or a run is trusted with those.
An export may have been downloaded, and gives nothing but plain settings.
"""

from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.files import read_json
from localrl.recipe.environments import has_sft_data, omit_prompt_additions
from localrl.recipe.exported import exported_recipe
from localrl.recipe.loading import read_raw
from localrl.recipe.lookup import find
from localrl.recipe.stages import POLICY_STAGES
from localrl.runs.folder import ROUNDS, ROUNDS_FORMAT, RunFolder

_DEEPEST = 5
"""As in RUN/sft/adapter/export/gguf/FILE."""
_HARNESS = Path("harness", "recipe.yaml")
_MADE_BY_A_RUN = (*POLICY_STAGES, "verifier", "export")


def best_of(path: Path) -> Path:
    """The run of the best model, if `path` is a folder of `localrl improve`."""
    if not (path / ROUNDS).is_file():
        return path
    if (best := read_json(path / ROUNDS, ROUNDS_FORMAT).get("best")) is None:
        raise InputError(f"{path} has no model yet. Resume it first.")
    return path / str(best)


def run_around(path: Path) -> RunFolder | None:
    """The run that `path` is, or that put it there. An export is no run, whatever files it has."""
    for folder in _upward(path):
        if RunFolder(folder).exists() and (folder == path or path.relative_to(folder).parts[0] in _MADE_BY_A_RUN):
            exported = (folder / _HARNESS, *(above / _HARNESS.with_name("prompts.json") for above in folder.parents))
            return None if any(map(Path.is_file, exported)) else RunFolder(folder)
    return None


def recipe_around(path: Path) -> dict[str, Any] | None:
    """That of the run or the export that `path` is in, with the experience that belongs to its weights."""
    if run := run_around(path):
        raw = read_raw(run.recipe)
        if experience := _experience_of(path, run):
            raw["harness"]["experience_file"] = str(experience.absolute())
        return raw
    export = next((folder for folder in _upward(path) if (folder / _HARNESS).is_file()), None)
    return exported_recipe(export / _HARNESS) if export else None


def verifier_around(name: str | Path) -> Path | None:
    run = run_around(best_of(Path(name).expanduser().resolve()))
    return run.adapter("verifier") if run and run.adapter("verifier").is_dir() else None


def named_recipe(name: str) -> dict[str, Any]:
    """A recipe, or that of a run or an export."""
    path = best_of(Path(name).expanduser().resolve())
    is_ours = RunFolder(path).exists() or (path / _HARNESS).is_file()
    raw = (recipe_around(path) if is_ours else None) or read_raw(find("recipes", name))
    if has_sft_data(raw):  # Its `sft` section is about to be taken out.
        omit_prompt_additions(raw)
    return raw


def _experience_of(path: Path, run: RunFolder) -> Path | None:
    """A build's, a checkpoint's or a stage's own. The run as a whole has that of its last stage."""
    inside = [folder for folder in _upward(path) if run.path in folder.parents]
    nearest = (folder / name for folder in inside for name in ("harness/experience.json", "experience.json"))
    return next(filter(Path.is_file, (*nearest, *map(run.experience, run.trained_stages()[-1:]))), None)


def _upward(path: Path) -> list[Path]:
    return [path, *path.parents[:_DEEPEST]] if path.exists() else []
