"""Excel workbooks, through openpyxl. One sheet is read, with its cells as text."""

import re
import warnings
import zlib
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from localrl.errors import InputError
from localrl.rows.row import Row
from localrl.rows.tables import HEAD, header_in, known_names, table_rows


def workbook_rows(path: Path) -> Iterator[Row]:
    """The sheet is the first visible one that has a known column, or else the first that holds anything."""
    from openpyxl import load_workbook  # type: ignore[import-untyped]

    try:
        with path.open("rb") as stream:
            with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which hold no data.
                book = load_workbook(stream, read_only=True, data_only=True)
            heads = {sheet: list(islice(_records(sheet), HEAD)) for sheet in book.worksheets}
            heads = {sheet: head for sheet, head in heads.items() if any(map(any, head))}
            if not heads:
                return
            headers = {sheet: head[header_in(head)] for sheet, head in heads.items()}
            sheet = max(heads, key=lambda one: (one.sheet_state == "visible", min(known_names(headers[one]), 2)))
            notes = [f"workbooks whose sheet '{other.title}' is not read" for other in heads if other is not sheet]
            start, width = header_in(heads[sheet]), len(headers[sheet])
            records = (cells + [""] * (width - len(cells)) for cells in islice(_records(sheet), start, None))
            yield from table_rows(path, heads[sheet][:start], records, "\t", notes)
    except (BadZipFile, zlib.error, EOFError, OSError, LookupError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(
            f"{path} is not a whole Excel workbook ({error!s:.200}). Save it as CSV or .xlsx, or unpack it."
        ) from None


def _records(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write a size that is too small.
    return ([_text(cell) for cell in cells] for cells in sheet.iter_rows())


def _text(cell: Any) -> str:
    """A number keeps its digits, its leading zeros and its percent sign. A date is written in ISO form."""
    from openpyxl.utils.escape import unescape  # type: ignore[import-untyped]

    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float() if re.fullmatch(r"0+(\.0+)?%", cell.number_format or ""):
            return f"{value * 100:.15g}%"
        case int() if re.fullmatch("0+", cell.number_format or ""):
            return str(value).zfill(len(cell.number_format))
        case float():
            return f"{value:.15g}"  # A spreadsheet's own precision, so that 0.1 + 0.2 is 0.3.
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case str():
            return str(unescape(value)).replace("\r\n", "\n").encode(errors="replace").decode()
        case _:
            return str(value)
