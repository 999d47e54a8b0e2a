"""The base class of a recipe's sections, and the marks that a setting can carry."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

M = TypeVar("M")
DEFAULT_LIMIT = 10**7
"""The limit of a whole number that has no `Limit`."""


@dataclass(frozen=True)
class PathTo:
    """Marks a setting that holds paths. They are made absolute and must exist, and files become part of the run."""

    kind: Literal["file", "folder", "file or folder"]
    may_be: Literal["model name", "preset name", "template name", "address", "other word"] | None = None
    """What the setting can hold instead of a path."""
    content: str | None = None
    """For a folder, the file in it whose content is part of the run."""


@dataclass(frozen=True)
class Limit:
    """Marks the largest value of a count, so that a typing mistake is refused before it fills the memory."""

    most: float


@dataclass(frozen=True)
class EachLike:
    """Marks a mapping whose values are changes to another section, and so have that section's settings."""

    section: type[BaseModel]


FILE, FOLDER, DATA = PathTo("file"), PathTo("folder"), PathTo("file or folder")
MODEL, ADAPTER = PathTo("folder", "model name"), PathTo("folder", content="adapter_model.safetensors")
PRESET, TARGET = PathTo("file", "preset name"), PathTo("file or folder", "address")
COMMAND, TEMPLATE = PathTo("file", "other word"), PathTo("file", "template name")
NO_LIMIT = Limit(math.inf)
MAY_CHANGE = object()
"""Marks a setting that affects speed, memory or logging but not what is learned, so a resumed run may change it."""
PROMPT_ADDITION = object()
"""Marks text that localrl adds to prompts. It defaults to empty for a model that was trained without it."""


def setting(default: Any, description: str, *marks: object, **constraints: Any) -> Any:
    """A pydantic field with marks. A default of `...` makes it required. The manual shows the description."""
    field = Field(default, description=description, **constraints)
    field.metadata.extend(marks)
    return field


def mark_of(field: FieldInfo, kind: type[M]) -> M | None:
    return next((mark for mark in field.metadata if isinstance(mark, kind)), None)


class Section(BaseModel):
    """A group of settings, which are strictly typed and within their limits."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @field_validator("*")
    @classmethod
    def _within_limit(cls, value: Any, info: ValidationInfo) -> Any:
        limit = mark_of(cls.model_fields[info.field_name or ""], Limit)
        most = limit.most if limit else DEFAULT_LIMIT
        for number in value.values() if isinstance(value, dict) else [value]:
            if isinstance(number, int | float if limit else int) and number > most:
                raise ValueError(f"it is over the limit of {most:,}")
        return value


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    """The sections that a field of this type can hold."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for part in get_args(annotation) for section in sections_in(part)]


def all_settings(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting at any depth, with its dotted key. `*` stands for a name of the user's choice."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        inner_prefix = f"{prefix}{name}.{'*.' if get_origin(field.annotation) is dict else ''}"
        like = mark_of(field, EachLike)
        for inner in [like.section] if like else sections_in(field.annotation):
            yield from all_settings(inner, inner_prefix)


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The dotted key of the first value that is wrong, and what is wrong with it."""
    first = error.errors()[0]
    return ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")


def written_out(value: Any) -> Any:
    """The mapping that a shorthand stands for: a list of reward names, or one number of tasks for both splits."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return {name: {} for name in value}
    return {"seen": value, "unseen": value} if isinstance(value, int) else value
