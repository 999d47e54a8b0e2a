"""From a name or a path, and overrides, to a checked recipe."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from localrl.errors import InputError
from localrl.recipe import paths, yaml_io
from localrl.recipe.environments import teaches_answer_form, without_answer_form
from localrl.recipe.explain import explain
from localrl.recipe.lookup import find
from localrl.recipe.overrides import apply_override
from localrl.recipe.schema import Recipe
from localrl.recipe.variants import variants


def load_recipe(name: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    return resolve(read_raw(find("recipes", str(name))), overrides)


def read_raw(path: Path, keep_comments: bool = False) -> dict[str, Any]:
    """A recipe file's content. Its relative paths start at its own folder."""
    raw = yaml_io.read(path, keep_comments)
    if not isinstance(raw, dict):
        raise InputError(f"{path} is not a recipe: it should hold keys such as 'model' and 'env'.")
    paths.anchor(raw, path.parent)
    if path.name == "recipe.yaml" and path.with_name("run.json").is_file():
        without_answer_form(raw)  # A run saves every setting, so one that lacks this was trained before it existed.
    return raw


def resolve(raw: dict[str, Any], overrides: Iterable[str] = ()) -> Recipe:
    """Applies overrides, whose relative paths start at the working folder, and checks the result."""
    is_taught = teaches_answer_form(raw)
    for override in overrides:
        apply_override(raw, override)
    if is_taught and isinstance(raw.get("model"), dict) and raw["model"].get("adapter"):
        without_answer_form(raw)  # The adapter stands in for the SFT that has been taken out.
    paths.anchor(raw, Path.cwd())
    try:
        recipe = Recipe.model_validate(raw)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    paths.require_existing(raw)
    if recipe.eval and recipe.eval.harnesses:
        variants(recipe)
    return recipe
