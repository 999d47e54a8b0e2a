"""Gathers conversations from a file in which each row is one message."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from itertools import chain, groupby, islice, pairwise
from typing import Any

from localrl.errors import InputError
from localrl.rows.columns import ROLES
from localrl.rows.fields import Fields, key_of
from localrl.rows.row import LONGEST, TOO_LONG, Row

_NUMBERED = "(id|no|nr|num|number|idx|index|#)"
_GROUPING = re.compile(f"(conv|convo|conversation|chat|thread|session|dialog|dialogue|episode|ticket|case){_NUMBERED}?")
_ORDER = re.compile(f"(turn|step|position|seq|sequence){_NUMBERED}?|(message|msg)(?!id){_NUMBERED}|(message)?order")
_TIME = re.compile("timestamp|createdat|sentat|time|datetime")
_IDENTIFIER = re.compile(f"(?!.*call).*{_NUMBERED}")
_LOOKED_AT = 50


def conversations_in(rows: Iterator[Row]) -> Iterator[Row]:
    """The file is one conversation, or one for each value of a column that groups its rows."""
    head = list(islice(rows, _LOOKED_AT))
    sample = [row.value for row in head if isinstance(row.value, dict)]
    column = _grouping_column(sample, head[0])
    orders = (name for pattern in (_ORDER, _TIME) for name in sample[0] if pattern.fullmatch(key_of(name)))
    order = next((name for name in orders if name != column), "")
    last, finished = "", set[str]()

    def group_of(row: Row) -> str:
        """A spreadsheet may give the id only in a conversation's first row."""
        nonlocal last
        return (last := _cell(row.value, column) or last)

    for key, group in groupby(chain(head, rows), group_of):
        members, size = list[Row](), 0
        for row in group:
            if key in finished:
                raise InputError(f"{row.place}: conversation {key} goes on after another. Sort the rows by {column}.")
            members.append(row)
            if row.problem or (size := size + len(json.dumps(row.value))) > LONGEST:
                yield replace(row, value=None, problem=row.problem or TOO_LONG)
                break
        else:
            yield _conversation(members, column, order)
        finished.add(key)


def _grouping_column(sample: list[dict[str, Any]], first: Row) -> str:
    """One that is named so, or else the only identifier that a question shares with its answer."""
    if named := [name for name in sample[0] if _GROUPING.fullmatch(key_of(name))]:
        return named[0]
    turns = [(one, after) for one, after in pairwise(sample) if _role(one) != _role(after)]
    shared = [
        name
        for name in sample[0]
        if _IDENTIFIER.fullmatch(key_of(name))
        and not _ORDER.fullmatch(key_of(name))
        and any(_cell(one, name) and _cell(one, name) == _cell(after, name) for one, after in turns)
    ]
    if len(shared) > 1:
        raise InputError(
            f"{first.file} has a message in each row, and any of the columns {', '.join(shared)} may say which "
            "conversation it is in. Rename the one that does to conversation_id."
        )
    return shared[0] if shared else ""


def _conversation(members: list[Row], column: str, order: str) -> Row:
    notes = [note for member in members for note in member.notes]
    messages = [member.value for member in members]
    if column and not _GROUPING.fullmatch(key_of(column)):
        notes.append(f"conversations whose rows were grouped by '{column}'")
    if order and (places := _places(messages, order)) is None:
        notes.append(f"conversations whose '{order}' is not always a number or an ISO date, kept in the file's order")
    elif order and places and places != sorted(places):
        turns = [turn for turn, _ in groupby(zip(places, map(_role, messages), strict=True))]
        if len(set(turns)) < len(turns) and not _TIME.fullmatch(key_of(order)):
            problem = f"its '{order}' starts again. Add a conversation_id column that tells its conversations apart"
            return replace(members[0], value=None, problem=problem)
        messages = [messages[index] for index in sorted(range(len(places)), key=places.__getitem__)]
        notes.append(f"conversations whose rows were put in the order of '{order}'")
    unkeyed = [
        {name: value for name, value in one.items() if name not in (column, order)} if isinstance(one, dict) else one
        for one in messages
    ]
    return replace(members[0], value=unkeyed, notes=tuple(notes))


def _places(messages: Sequence[Any], order: str) -> list[float] | None:
    cells = [_cell(message, order) for message in messages]
    with suppress(ValueError):
        return [float(cell) for cell in cells]
    with suppress(ValueError, OverflowError):
        return [datetime.fromisoformat(cell).timestamp() for cell in cells]
    return None


def _cell(message: Any, column: str) -> str:
    value = message.get(column) if isinstance(message, dict) else None
    return "" if value is None else str(value).strip()


def _role(message: Any) -> str:
    return str(Fields(message, "").peek(*ROLES, "type")) if isinstance(message, dict) else ""
