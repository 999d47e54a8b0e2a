"""Copies a recipe, with the files that it names, for editing."""

import shutil
from pathlib import Path

from localrl.errors import InputError
from localrl.files import created, destination
from localrl.recipe import yaml_io
from localrl.recipe.loading import load_recipe, read_raw
from localrl.recipe.lookup import find
from localrl.recipe.paths import path_settings
from localrl.recipe.section import PRESET, written_out


def copy_recipe(name: str, folder: Path) -> Path:
    """Writes `folder/recipe.yaml`. Folders and export presets are named and not copied."""
    recipe = load_recipe(name)
    raw = read_raw(find("recipes", name), keep_comments=True)
    if recipe.grpo:
        raw["grpo"]["rewards"] = written_out(raw["grpo"].get("rewards", list(recipe.grpo.rewards)))
        for reward, settings in recipe.grpo.rewards.items():
            raw["grpo"]["rewards"][reward]["file"] = settings.file or str(find("reward_fns", reward))

    copies: dict[Path, Path] = {}
    places: dict[Path, Path] = {}
    for setting in path_settings(raw):
        source = Path(setting.value)
        if not setting.is_content or not source.is_file() or setting.mark == PRESET:
            continue
        home = "reward_fns" if setting.key.startswith("grpo.rewards") else "" if source.suffix == ".py" else "data"
        relative = places.setdefault(source, Path(home, source.name))
        if copies.setdefault(folder / relative, source) != source:
            raise InputError(f"The recipe names two different files called {source.name}. Rename one.")
        setting.set(relative.as_posix())

    target = folder / "recipe.yaml"
    if folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder.")
    for path in (target, *copies):
        destination(path, _is_taken)
    for path, source in copies.items():
        with created(path, _is_taken) as partial:
            shutil.copyfile(source, partial)
    with created(target, _is_taken) as partial:
        partial.write_text(yaml_io.dump(raw), encoding="utf-8")
    return target if target.is_file() else target.resolve()


def _is_taken(_: Path) -> str:
    return "already exists, and init never overwrites. Name another folder."
