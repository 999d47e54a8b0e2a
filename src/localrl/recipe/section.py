"""What all sections of a recipe have in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def written_out(value: Any) -> Any:
    """The mapping that a shorthand stands for: a list of reward names, or one number of tasks for both splits."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return {name: {} for name in value}
    return {"seen": value, "unseen": value} if isinstance(value, int) else value
