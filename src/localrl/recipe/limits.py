"""Limits on the counts and sizes in settings, so that a slip of the finger is refused before it fills the memory."""

import math
from functools import reduce
from typing import Any

from pydantic import BaseModel

from localrl.errors import InputError

_ANY_COUNT = 10**7
_LOWER = {
    256: ("workers", "ahead", "proposals", "retries"),
    4096: ("group_size", "tasks_per_step", "batch_size", "accumulation", "parallel", "lora_rank", "runs", "epochs"),
    10**6: ("demonstrations", "tasks", "check_tokens"),
}
"""By a setting's last name. These are all held in memory at once, or multiply something that is."""
_LIMITS = {name: limit for limit, names in _LOWER.items() for name in names} | {"max_request_mb": 1024}
_PRODUCTS: dict[tuple[str, ...], int] = {
    ("grpo.tasks_per_step", "grpo.group_size", "grpo.scaffolding.proposals"): 2**16,
    ("distill.steps", "distill.tasks_per_step"): _ANY_COUNT,
    **{(f"{stage}.batch_size", f"{stage}.accumulation"): 2**16 for stage in ("sft", "verifier", "improve")},
}


def require_within_limit(name: str, value: Any) -> None:
    """Every whole number has a limit, but for a seed. Raises ValueError."""
    if name == "tasks" and isinstance(value, dict):
        name, value = "", max(value.values(), default=0)
    is_count = isinstance(value, int) or (isinstance(value, float) and name in _LIMITS)
    if is_count and name != "seed" and value > (limit := _LIMITS.get(name, _ANY_COUNT)):
        raise ValueError(f"it is over the limit of {limit:,}")


def require_products_within_limits(recipe: BaseModel) -> None:
    for keys, limit in _PRODUCTS.items():
        factors = {key: value for key in keys if (value := _setting(recipe, key))}
        if (product := math.prod(factors.values())) > limit:
            raise InputError(f"{' times '.join(factors)} is {product:,}, which is over the limit of {limit:,}.")


def _setting(recipe: BaseModel, key: str) -> Any:
    """None where its section is off."""
    return reduce(lambda section, name: section and getattr(section, name), key.split("."), recipe)
