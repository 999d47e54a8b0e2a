"""CSV files, with any of the usual delimiters."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from localrl.errors import InputError
from localrl.files import open_text
from localrl.rows.row import LONGEST, TOO_LONG, Row
from localrl.rows.tables import HEAD, Cells, header_in, known_names, table_rows

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 2**16
_QUOTED = re.compile(r'"(?:[^"]|"")*+"?')


def csv_rows(path: Path) -> Iterator[Row]:
    """A quote that is left open ends the reading."""
    csv.field_size_limit(max(LONGEST, csv.field_size_limit()))
    head = [line[:_LONGEST_HEADER] for line in islice(_lines(path, 0), HEAD)]
    hinted = bool(head and re.fullmatch(r"(?i)sep=.\n?", head[0]))  # Excel's way to name the delimiter.
    layouts = (_layout(head[hinted:], delimiter) for delimiter in (head[0][4] if hinted else _DELIMITERS))
    _, delimiter, above = max(layouts, key=lambda layout: layout[0])
    return table_rows(path, above, _records(path, hinted + len(above), delimiter), delimiter)


def _lines(path: Path, start: int) -> Iterator[str]:
    with open_text(path) as stream:
        yield from islice(iter(lambda: stream.readline(LONGEST + 1), ""), start, None)


def _layout(head: list[str], delimiter: str) -> tuple[tuple[int, int], str, list[list[str]]]:
    """How well the delimiter fits, and the rows that would lie above the header."""
    rows = [
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if line.strip(f"{_DELIMITERS} \n") else []
        for line in head
    ]
    start = header_in(rows)
    header = rows[start] if rows else []
    return (known_names(header), len(header)), delimiter, rows[:start]


def _records(path: Path, start: int, delimiter: str) -> Iterator[Cells]:
    if _quotes_are_text(_lines(path, start), delimiter):
        yield from (line.rstrip("\n").split(delimiter) for line in _lines(path, start))
        return
    padded, number = f"{delimiter} " in next(_lines(path, start), ""), 0
    try:
        for cells in csv.reader(_lines(path, start), delimiter=delimiter, strict=True, skipinitialspace=padded):
            yield cells
            number += 1
    except csv.Error as error:
        cause = TOO_LONG if "field limit" in str(error) else f"it is not valid CSV ({error}). Check its quotes"
        raise InputError(f"{path}, {f'row {number}' if number else 'its header'}: {cause}.") from None


def _quotes_are_text(lines: Iterable[str], delimiter: str) -> bool:
    """Whether the file was written without quoting, as tab-separated files often are.

    Each line is then a whole row, and either a cell goes on after its closing quote, or the only open quotes are
    ditto marks.
    """
    width, goes_on, has_ditto = 0, False, False
    for line in filter(str.strip, lines):
        if line.count(delimiter) + 1 != (width := width or line.count(delimiter) + 1):
            return False
        for cell in line.rstrip("\n").split(delimiter) if '"' in line and not goes_on else ():
            if cell == '"':
                has_ditto = True
            elif cell.count('"') % 2 and (has_ditto or cell.startswith('"')):
                return False
            elif not has_ditto and (quoted := _QUOTED.match(cell)) and quoted.end() < len(cell):
                goes_on = True
    return goes_on or (has_ditto and width > 1)
