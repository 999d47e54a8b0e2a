"""What the commands do, as functions. Bad input raises `InputError`, and an explained failure `RunError`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from localrl.recipe.lookup import bundled, find

# The rest is imported on use: `import localrl` is part of every command's and every game worker's start.


def run(recipe: str | Path, overrides: Sequence[str] = (), out: str | Path | None = None) -> dict[str, Any]:
    """Runs or resumes a recipe in the folder `out`, and returns its summary, with the folder under `path`."""
    from localrl.pipeline import run_recipe
    from localrl.recipe.loading import load_recipe

    loaded = load_recipe(recipe, _as_list(overrides))
    folder = Path(out).expanduser() if out else _default_folder(find("recipes", str(recipe)))
    return run_recipe(loaded, folder) | {"path": str(folder)}


def evaluate(target: str | Path, overrides: Sequence[str] = (), recipe: str | Path | None = None) -> dict[str, Any]:
    """Scores a run, an adapter or a model, by model as in a summary's `eval`.

    A run and its adapters use the run's recipe. Anything else uses `recipe`, or the quickstart.
    """
    from localrl.scoring import score_target

    return score_target(str(target), _as_list(overrides), str(recipe) if recipe else None)


def recipes() -> dict[str, str]:
    """The bundled recipes' names, with a line about each."""
    files = bundled("recipes").items()
    return {name: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for name, path in files}


def init(recipe: str | Path, folder: str | Path) -> Path:
    """Copies a recipe and the files that it names into a folder, and returns the copy's path."""
    from localrl.recipe.copying import copy_recipe

    return copy_recipe(str(recipe), Path(folder).expanduser())


def _as_list(overrides: Sequence[str]) -> list[str]:
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _default_folder(recipe: Path) -> Path:
    from localrl.runs.folder import RunFolder

    if recipe.name != "recipe.yaml":
        return Path("runs", recipe.stem)
    return recipe.parent if RunFolder(recipe.parent).exists() else Path("runs", recipe.resolve().parent.name)
