"""CSV and Parquet."""

import csv
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.files import open_text
from localrl.rows.row import LONGEST, TOO_LONG, Row, checked

_DELIMITERS = ",;\t|"
_BATCH = 64


def csv_rows(path: Path) -> Iterator[Row]:
    """Headers are put in lower case. A quote that is left open ends the reading."""
    csv.field_size_limit(max(LONGEST, csv.field_size_limit()))
    with open_text(path) as stream:
        lines = iter(lambda: stream.readline(LONGEST + 1), "")
        first = next((line for line in lines if line.strip(f"{_DELIMITERS} \n")), "")
        if first.lower().startswith("sep=") and len(first.rstrip("\n")) == len("sep=;"):  # Excel's hint.
            delimiter, first = first[4], next(lines, "")
        else:
            delimiter = max(_DELIMITERS, key=first.count)
        number = 0
        try:
            padded = f"{delimiter} " in first
            records = csv.reader(chain([first], lines), delimiter=delimiter, strict=True, skipinitialspace=padded)
            names = [name.strip().lower() for name in next(records, [])]
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise InputError(f"{path} has two columns named '{twice[0]}'.")
            for number, cells in enumerate(records, 1):
                if any(cell.strip() for cell in cells):
                    yield _csv_row(path, number, names, cells, delimiter)
        except csv.Error as error:
            cause = TOO_LONG if "field limit" in str(error) else f"it is not valid CSV ({error}). Check its quotes"
            raise InputError(f"{path}, row {number + 1}: {cause}.") from None


def _csv_row(path: Path, number: int, names: list[str], cells: list[str], delimiter: str) -> Row:
    width = max(index for index, name in enumerate(names, 1) if name) if any(names) else 0
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        header = delimiter.join(names)[:80]
        return Row(path, number, problem=f"it has {len(cells)} cells, and the header ({header!r}) has {width}")
    if sum(map(len, cells)) > LONGEST:
        return Row(path, number, problem=TOO_LONG)
    fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return Row(path, number, fields, delimiter=delimiter)


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(_BATCH, use_threads=False)
            values = (value for batch in batches for value in batch.to_pylist(maps_as_pydicts="strict"))
            for number, value in enumerate(values, 1):
                text = json.dumps(value, default=str, ensure_ascii=False)
                if len(text) > LONGEST:
                    yield Row(path, number, problem=TOO_LONG)
                else:
                    row = json.loads(text, object_hook=_without_nulls)
                    yield checked(path, number, dict.fromkeys(value) | row)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {str(error).splitlines()[0]}") from None


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives a column one type, so it pads each call's arguments with those of every other tool."""
    return {name: value for name, value in fields.items() if value is not None}
