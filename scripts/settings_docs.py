"""Writes the tables of docs/reference/recipes.md from the recipe's schema: `python scripts/settings_docs.py`."""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from localrl.recipe.schema import Recipe
from localrl.recipe.section import MAY_CHANGE, NO_LIMIT, Limit, mark_of, sections_in

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "reference/recipes.md"
MARKER = "<!-- scripts/settings_docs.py writes the rest of this page from src/localrl/recipe. -->"
_ENTRIES: dict[object, str] = {dict: ".NAME.", list: "[]."}
Headings = dict[type[BaseModel], str]


def generated_page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    tables = "\n\n".join([MARKER, *_section(Recipe, "General", "", {})])
    return introduction + re.sub(r"(?<=\]\()[\w-]+\.md", _path_to_page, tables) + "\n"


def _path_to_page(name: re.Match[str]) -> str:
    """The schema links to a page by its file name alone, whichever folder of the manual has it."""
    (page,) = DOCS.glob(f"*/{name[0]}")
    return page.name if page.parent == PAGE.parent else f"../{page.parent.name}/{page.name}"


def _section(section: type[BaseModel], heading: str, prefix: str, headings: Headings) -> Iterator[str]:
    """A section that several keys share gets one table, which the later keys link to."""
    headings[section] = heading
    rows = [_row(prefix + name, field, headings) for name, field in section.model_fields.items() if field.description]
    yield f"## {heading}"
    yield inspect.cleandoc(section.__doc__ or "")
    yield "\n".join(["| key | default | meaning |", "|---|---|---|", *rows])
    for name, field in section.model_fields.items():
        key = prefix + name
        if field.discriminator:
            yield f"## {key}\n\n`{key}.name` chooses one of the [environments](environments.md) below."
        for inner in sections_in(field.annotation):
            if inner not in headings:
                kind = f": {_choices(inner.model_fields['name'].annotation)[0]}" if field.discriminator else ""
                entry = _ENTRIES.get(get_origin(field.annotation), ".")
                yield from _section(inner, key + kind, key + entry, headings)


def _row(key: str, field: FieldInfo, headings: Headings) -> str:
    sentences = [str(field.description)]
    for heading in filter(None, map(headings.get, sections_in(field.annotation))):
        sentences.append(f"It has the keys of [`{heading}`](#{heading.replace('.', '')}).")
    if choices := _choices(field.annotation):
        sentences.append(f"{'Choices' if choices[1:] else 'Must be'}: {', '.join(f'`{one}`' for one in choices)}.")
    limit = mark_of(field, Limit)
    bounds = [mark.le for mark in field.metadata if hasattr(mark, "le")]
    sentences += [f"At most {most:,}." for most in ([limit.most] if limit and limit != NO_LIMIT else bounds)]
    if MAY_CHANGE in field.metadata:
        sentences.append("May change on resuming.")
    return f"| `{key}` | {'required' if field.is_required() else f'`{_yaml(field.default)}`'} | {' '.join(sentences)} |"


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [] if get_origin(annotation) is dict else [one for part in get_args(annotation) for one in _choices(part)]


def _yaml(value: Any) -> str:
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_defaults=True)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    return value if isinstance(value, str) and re.fullmatch(r"[a-zA-Z][\w-]*", value) else json.dumps(value)


if __name__ == "__main__":
    PAGE.write_text(generated_page(), encoding="utf-8")
