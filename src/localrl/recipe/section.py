"""What all sections of a recipe have in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from localrl.recipe.limits import require_within_limit


class Section(BaseModel):
    """Settings that are strictly typed, and within the limits on counts and sizes."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @field_validator("*")
    @classmethod
    def _within_limit(cls, value: Any, info: ValidationInfo) -> Any:
        require_within_limit(info.field_name or "", value)
        return value


def written_out(value: Any) -> Any:
    """The mapping that a shorthand stands for: a list of reward names, or one number of tasks for both splits."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return {name: {} for name in value}
    return {"seen": value, "unseen": value} if isinstance(value, int) else value
