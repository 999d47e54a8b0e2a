"""Parquet files, a batch of rows at a time."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from localrl.errors import InputError
from localrl.rows.row import LONGEST, PADDED, TOO_LONG, Row, checked, without_nulls

_BATCH = 64


def parquet_rows(path: Path) -> Iterator[Row]:
    """Arrow gives a column one type, so it pads each call's arguments with those of every other tool."""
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
                    continue
                padded = json.loads(text)
                row = {name: without_nulls(cell) for name, cell in padded.items()}
                yield replace(checked(path, number, row), notes=(PADDED,) * (row != padded))
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {str(error).splitlines()[0]}") from None
