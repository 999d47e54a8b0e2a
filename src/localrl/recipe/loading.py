"""From a name or a path, and overrides, to a checked recipe and its variants under other harnesses."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from localrl.errors import InputError
from localrl.recipe import paths, yaml_io
from localrl.recipe.environments import has_legacy_prompts, has_sft_data, omit_prompt_additions
from localrl.recipe.explain import default_at, explain
from localrl.recipe.lookup import find
from localrl.recipe.schema import Recipe
from localrl.recipe.section import written_out
from localrl.recipe.stages import NO_TRAINING

OWN = "own"


def load_recipe(name: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    return resolve(read_raw(find("recipes", str(name))), overrides)


def read_raw(path: Path, keep_comments: bool = False, trained: bool = False) -> dict[str, Any]:
    """A recipe file's content, with its paths anchored at its folder. It is `trained` if its SFT is already done."""
    raw = yaml_io.read(path, keep_comments)
    if not isinstance(raw, dict):
        raise InputError(f"{path} is not a recipe: it should hold keys such as 'model' and 'env'.")
    paths.anchor(raw, path.parent)
    # A run saves every setting, so one that lacks the additions was trained before they existed.
    is_saved = path.name == "recipe.yaml" and path.with_name("run.json").is_file()
    if is_saved or (trained and has_sft_data(raw)):
        omit_prompt_additions(raw)
    is_exported = path.name == "recipe.yaml" and path.with_name("prompts.json").is_file()
    if (is_saved or is_exported) and has_legacy_prompts(raw.get("env")):
        raw["env"].setdefault("legacy_prompts", True)
    return raw


def resolve(raw: dict[str, Any], overrides: Iterable[str] = ()) -> Recipe:
    """Applies overrides, whose relative paths start at the working folder, and checks the result."""
    had_sft_data = has_sft_data(raw)
    for override in overrides:
        apply_override(raw, override)
    if had_sft_data and isinstance(raw.get("model"), dict) and raw["model"].get("adapter"):
        omit_prompt_additions(raw)  # The adapter stands in for the SFT that has been taken out.
    paths.anchor(raw, Path.cwd())
    try:
        recipe = Recipe.model_validate(raw)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    paths.require_existing(raw)
    if recipe.eval and recipe.eval.harnesses:
        variants(recipe)
    return recipe


def key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def is_overridden(overrides: Iterable[str], *keys: str) -> bool:
    """Whether an override sets one of the keys, or a setting within one."""
    return any(f"{key_of(override)}.".startswith(f"{key}.") for override in overrides for key in keys)


def apply_override(raw: dict[str, Any], override: str) -> None:
    """Sets one dotted key in place. The value is YAML, and `null` removes a reward."""
    key, equals, text = override.partition("=")
    *parents, last = names = key.strip().split(".")
    if not equals or not all(names):
        raise InputError(f"'{override}' is not an override. Write key=value, such as grpo.steps=20.")
    if not text.strip():
        raise InputError(f"{key} has no value. To unset it, write {key}=null.")
    value = yaml_io.parse(text, f"The value of {key}")
    node = raw
    for depth, name in enumerate(parents, 1):
        if node.get(name) is None:
            # Changing one entry of a default mapping must not drop the others.
            node[name] = default_at(parents[:depth])
        elif parents[:depth] in (["eval", "tasks"], ["grpo", "rewards"]):
            node[name] = written_out(node[name])
        if not isinstance(node[name], dict):
            raise InputError(f"Cannot set {key}: {'.'.join(parents[:depth])} is not a section.")
        node = node[name]
    if value is None and parents == ["grpo", "rewards"] and last in node:
        del node[last]
    else:
        node[last] = value


def variants(recipe: Recipe) -> dict[str, Recipe]:
    """Those of `eval.harnesses`, or else the recipe's own. The others are measured against the first."""
    named = (recipe.eval and recipe.eval.harnesses) or {OWN: {}}
    return {name: variant(recipe, name, changes) for name, changes in named.items()}


def variant(recipe: Recipe, name: str, changes: dict[str, Any]) -> Recipe:
    raw: dict[str, Any] = recipe.model_dump() | NO_TRAINING | {"export": None}
    harness, verify = raw["harness"] | {"consolidator": None}, changes.get("verify")
    if harness["verify"] and isinstance(verify, dict) and {"by", "endpoint", "adapter"} & verify.keys():
        harness["verify"] |= {"by": "policy", "endpoint": None, "adapter": None}  # It names a verifier of its own.
    try:
        return Recipe.model_validate(raw | {"harness": _merged(harness, changes)})
    except ValidationError as error:
        raise InputError(f"eval.harnesses.{name}: {explain(error)}") from None


def _merged(settings: Any, changes: Any) -> Any:
    if not isinstance(settings, dict) or not isinstance(changes, dict):
        return changes
    return settings | {key: _merged(settings.get(key), value) for key, value in changes.items()}
