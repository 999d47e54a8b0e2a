"""JSON Lines, a JSON array, or JSON documents one after another. Only a row at a time is held."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from localrl.errors import InputError
from localrl.files import open_text
from localrl.rows.row import LONGEST, TOO_DEEP, TOO_LONG, Row, checked

_CHUNK = 2**16
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()
_WRAPPERS = ("data", "rows", "examples", "items", "train")


def json_rows(path: Path) -> Iterator[Row]:
    with open_text(path) as stream:
        by_line = _is_lines(stream, path)
    with open_text(path) as stream:
        for row in _lines(stream, path) if by_line else _Documents(stream, path).rows():
            if row.number == 1 and (inner := _wrapped(row.value)):
                beside = [name for name, value in row.value.items() if value is not inner]
                notes = tuple(f"files whose field '{name}', beside their rows, is not used" for name in beside)
                yield from (Row(path, n, value, notes=notes * (n == 1)) for n, value in enumerate(inner, 1))
            else:
                yield row


def _is_lines(stream: TextIO, path: Path) -> bool:
    """The content decides, as people give either kind either name. The name counts where the first row is broken."""
    lines = (line.strip() for line in iter(lambda: stream.readline(16 * _CHUNK), "") if line.strip())
    first, second = next(lines, ""), next(lines, "")
    if _is_whole(first):
        return bool(second)
    if first in ("{", "[") or first.endswith(",") or second == "]":
        return False
    named = bool({".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes})
    return not first.startswith("[") and (named or (second.startswith("{") and _is_whole(second)))


def _is_whole(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _wrapped(value: Any) -> list[Any] | None:
    """As in `{"data": [...]}`."""
    if not isinstance(value, dict) or len(value) > 3:
        return None
    (name, rows), *others = [item for item in value.items() if isinstance(item[1], list)] or [("", [])]
    is_table = name.lower() in _WRAPPERS and not others and all(isinstance(row, dict) for row in rows)
    return rows if is_table and set(value) <= {name, "version", "meta", "metadata", "name", "info"} else None


def _lines(stream: TextIO, path: Path) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: stream.readline(LONGEST + 1), ""), 1):
        if len(line) > LONGEST:
            while line and not line.endswith("\n"):
                line = stream.readline(_CHUNK)
            yield Row(path, number, problem=TOO_LONG)
        elif line := line.lstrip("\ufeff").strip():  # Files that were joined keep their byte-order marks.
            try:
                yield checked(path, number, json.loads(line))
            except RecursionError:
                yield Row(path, number, problem=TOO_DEEP)
            except ValueError as error:
                cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                yield Row(path, number, problem=f"it is not valid JSON ({cause})")


class _Documents:
    """A fault of syntax ends the reading, since nothing says where the next row starts."""

    def __init__(self, stream: TextIO, path: Path) -> None:
        self._stream = stream
        self._path = path
        self._text = ""
        self._at = 0
        self._lines_before = 0
        self._number = 0

    def rows(self) -> Iterator[Row]:
        in_array = self._take("[")
        for self._number in count(1):
            if in_array and self._take("]"):
                if self._peek():
                    raise self._refusal("there is more after the list's end", self._at)
                return
            if not in_array and not self._peek():
                return
            yield checked(self._path, self._number, self._value())
            if in_array and not self._take(",") and self._peek() != "]":
                cause = "a comma is missing after it" if self._peek() else "the file ends before its list does"
                raise self._refusal(cause, self._at)

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._refusal(TOO_DEEP, self._at) from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - len("\\ud83d\\ude0")
                if cut_short and len(self._text) - self._at > LONGEST:
                    raise self._refusal(TOO_LONG, self._at) from None
                place = error.pos - self._at
                if not cut_short or not self._read():
                    raise self._refusal(f"it is not valid JSON ({error.msg})", self._at + place) from None
            except ValueError as error:
                raise self._refusal(f"it is not valid JSON ({error})", self._at) from None
            else:
                length = end - self._at
                if end < len(self._text) - len("e+") or not self._read():  # A number may go on.
                    self._at += length
                    return value

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _peek(self) -> str:
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read():
                return ""
        self._at = found.start()
        return found[0]

    def _read(self) -> bool:
        """Doubles what is held of a long row, so that parsing it again and again stays linear."""
        self._lines_before += self._text.count("\n", 0, self._at)
        held = self._text[self._at :]
        more = self._stream.read(max(min(len(held), LONGEST - len(held)), _CHUNK))
        self._text, self._at = held + more, 0
        return bool(more)

    def _refusal(self, cause: str, at: int) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return InputError(f"{self._path}, row {self._number} (line {line}): {cause}.")
