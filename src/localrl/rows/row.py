"""A row, and the limits on one."""

import ast
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LONGEST = 32 * 2**20
"""Characters in a row."""
DEEPEST = 64
TOO_LONG = f"it is over the limit of {LONGEST // 2**20} MB for a row"
TOO_DEEP = f"it is nested deeper than the limit of {DEEPEST} levels"

PADDED = "rows whose nulls were dropped, as Arrow pads each object with the fields of all the others"

_SURROGATE = re.compile("[\ud800-\udfff]")
_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*['"]((role|content)['"]\s*:|type['"]\s*:\s*['"](message|reasoning|function_call)['"])""",
    re.IGNORECASE,
)
_LONGEST_LITERAL = 2**20


@dataclass(frozen=True)
class Row:
    """One row of a data file: its value, or the problem that kept it from being read."""

    file: Path
    number: int
    """From 1: the line in JSONL, the row below the header in a table, and the item elsewhere."""
    value: Any = None
    problem: str = ""
    delimiter: str = ""
    """That of a CSV file, or a tab for a workbook. The cells of both are all text."""
    notes: tuple[str, ...] = ()
    """What was left out or changed in reading it. The first row also has the notes on its file."""

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.number}"


def checked(file: Path, number: int, value: Any) -> Row:
    try:
        require_sound(value)
    except ValueError as error:
        return Row(file, number, problem=str(error))
    return Row(file, number, value)


def require_sound(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                if not item.isascii() and _SURROGATE.search(item):
                    raise ValueError("it holds half of an escaped surrogate pair, which is not text")
            elif isinstance(item, dict):
                below += [*item, *item.values()]
            elif isinstance(item, list):
                below += item
        if not (level := below):
            return
    raise ValueError(TOO_DEEP)


def unpacked(value: Any, name: str) -> Any:
    """What a field holds, where it was stored as text: JSON, or the Python that pandas writes into a CSV cell."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        content = json.loads(value, strict=False)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        try:
            content = json.loads(json.dumps(ast.literal_eval(value.strip()[:_LONGEST_LITERAL])))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise ValueError(f"{name} is not valid JSON ({error})") from None
    require_sound(content)
    return content


def messages_unpacked(value: Any) -> Any:
    """For a field that holds either text or a list of messages, which may itself be stored as text."""
    return unpacked(value, "its list of messages") if isinstance(value, str) and _MESSAGES.match(value) else value


def without_nulls(value: Any) -> Any:
    """Less the fields that are null, at any depth. A list keeps its length."""
    if isinstance(value, dict):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def lowered(fields: dict[str, Any]) -> dict[str, Any]:
    """By names in lower case, less those that hold nothing, which pandas writes as NaN."""
    return {name.strip().lower(): value for name, value in fields.items() if value is not None and value == value}
