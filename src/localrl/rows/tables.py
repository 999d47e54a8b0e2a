"""Rows from the cells of a CSV file or a worksheet, with what spreadsheets put around and into a table."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from localrl.errors import InputError
from localrl.rows.columns import ANSWERS, CONTENTS, CONVERSATIONS, QUESTIONS, REPLIES, ROLES, SYSTEM
from localrl.rows.row import LONGEST, TOO_LONG, Row

HEAD = 20
"""The header is looked for in this many rows."""
Cells = Sequence[str]

_KNOWN = {*QUESTIONS, *REPLIES, *ANSWERS, *SYSTEM, *CONVERSATIONS, *ROLES, *CONTENTS}
_NAME = re.compile(r"(?![-+]?[\d.,]+\Z).{1,64}")
_ERROR = re.compile(r"#(N/[ADB]|NV|[¡¿]?[A-Z][A-Z/0]{2,10} ?[!?])|Err:\d{3}")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt)\s*:?", re.IGNORECASE)


def known_names(cells: Cells) -> int:
    return len(_KNOWN.intersection(cell.strip().lower() for cell in cells))


def header_in(head: Sequence[Cells]) -> int:
    """The index of the header among a table's first rows. A title, or details of an export, may come before it."""
    filled = [[cell.strip() for cell in cells if cell.strip()] for cells in head]
    rows = [index for index, cells in enumerate(filled) if cells]
    if not rows or known_names(filled[rows[0]]) >= min(len(head[rows[0]]), 2):
        return rows[0] if rows else 0
    for index in rows:
        is_widest = all(len(cells) < len(filled[index]) for cells in filled[:index])
        if known_names(filled[index]) >= (1 if is_widest else 2) and _NAME.fullmatch(filled[index][0]):
            return index
    # No column is known. A title is then one cell, which is padded to the table's width or has a gap below it.
    title, *below = rows
    is_title = len(filled[title]) == 1 and head[title][0].strip() and below and len(filled[below[0]]) > 1
    return below[0] if is_title and (len(head[title]) > 1 or below[0] > title + 1) else title


def table_rows(
    path: Path, above: Sequence[Cells], records: Iterable[Cells], delimiter: str, notes: Sequence[str] = ()
) -> Iterator[Row]:
    """`records` start with the header, whose names are put in lower case."""
    records = iter(records)
    names = [name.strip().lower() for name in next(records, ())]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named '{twice[0]}'.")
    pending = [*notes, *("lines above a table's header, left out" for cells in above if "".join(cells).strip())]
    last, totals, total = None, 0, ""
    for number, cells in enumerate(records, 1):
        if not (first := next((cell.strip() for cell in cells if cell.strip()), "")):
            continue
        if first.lower() in names and [cell.strip().lower() for cell in cells] == names and len(names) > 1:
            pending.append("lines that repeat a table's header, left out")
            continue
        if last:
            yield last
        last = _row(path, number, names, cells, delimiter)
        if pending and not last.problem:
            last, pending = replace(last, notes=(*last.notes, *pending)), []
        total = first if _TOTAL.fullmatch(first) else ""
        totals += bool(total)
    if last and total and totals == 1:  # Where other rows start so, it is one of a column's values.
        yield replace(last, value=None, problem=f"it is the last row and starts with {total!r}, so it is no example")
    elif last:
        yield replace(last, notes=(*last.notes, *pending))


def _row(path: Path, number: int, names: list[str], cells: Cells, delimiter: str) -> Row:
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        header = delimiter.join(names)[:80]
        return Row(path, number, problem=f"it has {len(cells)} cells, and the header ({header!r}) has {width}")
    if sum(map(len, cells)) > LONGEST:
        return Row(path, number, problem=TOO_LONG)
    fields, notes = {}, []
    for place, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name:
            fields[name] = cell
        elif cell.strip():
            notes.append(f"rows whose column {place}, which has no name, is not used")
        if len(cell) < 20 and _ERROR.fullmatch(cell.strip()):
            if name in _KNOWN or not known_names(names):
                return Row(path, number, problem=f"its '{name}' holds the spreadsheet error {cell.strip()}")
            notes.append(f"rows whose '{name:.40}' holds a spreadsheet error")
        elif _spans_ditto_marks(cell, delimiter):
            notes.append('rows with a cell of several lines, which may be rows between two lone " marks')
    return Row(path, number, fields, delimiter=delimiter, notes=tuple(notes))


def _spans_ditto_marks(cell: str, delimiter: str) -> bool:
    ends = {cell[:1], cell[-1:]}
    return delimiter in ends and ends <= {delimiter, "\n"} and "\n" in cell
