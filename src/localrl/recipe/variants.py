"""The harnesses that a comparison plays, each as a whole recipe."""

from typing import Any

from pydantic import ValidationError

from localrl.errors import InputError
from localrl.recipe.explain import explain
from localrl.recipe.schema import Recipe
from localrl.recipe.stages import NO_TRAINING

OWN = "own"


def variants(recipe: Recipe) -> dict[str, Recipe]:
    """Those of `eval.harnesses`, or else the recipe's own. The others are measured against the first."""
    named = (recipe.eval and recipe.eval.harnesses) or {OWN: {}}
    return {name: variant(recipe, name, changes) for name, changes in named.items()}


def variant(recipe: Recipe, name: str, changes: dict[str, Any]) -> Recipe:
    raw: dict[str, Any] = recipe.model_dump() | NO_TRAINING | {"export": None}
    harness = raw["harness"] | {"consolidator": None}
    if harness["verify"] and {"by", "endpoint", "adapter"} & set(_section(changes.get("verify"))):
        harness["verify"] |= {"by": "policy", "endpoint": None, "adapter": None}  # It names a verifier of its own.
    try:
        return Recipe.model_validate(raw | {"harness": _merged(harness, changes)})
    except ValidationError as error:
        raise InputError(f"eval.harnesses.{name}: {explain(error)}") from None


def _section(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _merged(settings: Any, changes: Any) -> Any:
    if not isinstance(settings, dict) or not isinstance(changes, dict):
        return changes
    return settings | {key: _merged(settings.get(key), value) for key, value in changes.items()}
