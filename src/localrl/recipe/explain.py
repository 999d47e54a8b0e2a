"""Looks keys up in the schema, to explain what is wrong with a recipe in the recipe's own words."""

import reprlib
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from localrl.errors import suggest
from localrl.recipe.environments import BY_NAME
from localrl.recipe.schema import Recipe
from localrl.recipe.section import sections_in

_MOST_NAMED = 20
_briefly = reprlib.Repr()
_briefly.maxstring, _briefly.maxlevel = 120, 2


def explain(error: ValidationError) -> str:
    lines = [_explain(detail) for detail in error.errors()[:_MOST_NAMED]]
    more = error.error_count() - len(lines)
    return "\n".join([*lines, f"There are {more} more mistakes."] if more else lines)


def default_at(names: Sequence[str]) -> dict[str, Any]:
    """A copy of the mapping that a key defaults to, or an empty one."""
    section = _section_at(names[:-1])
    field = section.model_fields.get(names[-1]) if section else None
    if field is None or not isinstance(field.default, dict):
        return {}
    return dict(TypeAdapter(dict[str, Any]).dump_python(field.default))


def _explain(detail: ErrorDetails) -> str:
    location = [str(part) for part in detail["loc"] if part != "[key]"]
    in_env = location[:1] == ["env"] and len(location) > 1
    key = ".".join(location[:1] + location[2:] if in_env else location)
    match detail["type"]:
        case "extra_forbidden":
            return f"Unknown key '{key}'. {_nearest(location)}"
        case "missing":
            return f"{key} is required."
        case "union_tag_invalid" | "union_tag_not_found":
            name = str(detail["input"].get("name", ""))
            return f"env.name: no environment is named '{name}'. {suggest(name, BY_NAME)}"
        case "value_error":
            return f"{key or 'recipe'}: {detail['ctx']['error']}."
        case "model_type" | "model_attributes_type":
            return f"{key} must be a section of settings, not {_briefly.repr(detail['input'])}."
    return f"{key}: {detail['msg'].replace('Input should', 'must')}, not {_briefly.repr(detail['input'])}."


def _nearest(location: list[str]) -> str:
    *parents, name = location
    section = _section_at(parents) or Recipe
    tops = {top: _section_at([top]) for top in Recipe.model_fields if top != "env"}
    if homes := [f"{top}.{name}" for top, own in tops.items() if own and name in own.model_fields]:
        return f"Did you mean {' or '.join(map(repr, homes))}?"
    prefix = "env." if parents[:1] == ["env"] else "".join(f"{parent}." for parent in parents)
    sentence = suggest(name, section.model_fields)
    return sentence.replace("mean '", f"mean '{prefix}")


def _section_at(names: Sequence[str]) -> type[BaseModel] | None:
    if len(names) == 2 and names[0] == "env":
        return BY_NAME.get(names[1])
    section: type[BaseModel] | None = Recipe
    for name in names:
        if section is None or name not in section.model_fields:
            return None
        section = next(iter(sections_in(section.model_fields[name].annotation)), None)
    return section
