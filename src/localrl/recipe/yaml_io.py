"""YAML 1.2, in which `off` is a word, `1e-5` is a number and a repeated key is an error."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from localrl.errors import InputError
from localrl.files import open_text

_MOST_CHARS, _MOST_VALUES, _DEEPEST = 500_000, 10_000, 32


def read(path: Path, keep_comments: bool = False) -> Any:
    with open_text(path) as stream:
        return parse(stream.read(_MOST_CHARS + 1), str(path), keep_comments)


def parse(text: str, source: str, keep_comments: bool = False) -> Any:
    try:
        if excess := _excess(text):
            raise InputError(f"{source} is too large for settings: it {excess}.")
        return YAML(typ="rt" if keep_comments else "safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise InputError(f"{source} is not valid YAML{line}: {error.problem}.") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _excess(text: str) -> str:
    """Measures what the text would become with its aliases written out, and builds none of it."""
    if len(text) > _MOST_CHARS:
        return f"has over {_MOST_CHARS:,} characters"
    values = chars = 0
    sizes: dict[str | None, tuple[int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.AliasEvent):
            more_values, more_chars = sizes.get(event.anchor, (0, 0))
            values, chars = values + 1 + more_values, chars + more_chars
        elif isinstance(event, events.ScalarEvent):
            sizes[event.anchor] = 0, len(event.value)
            values, chars = values + 1, chars + len(event.value)
        elif isinstance(event, events.CollectionStartEvent):
            sizes[event.anchor] = _MOST_VALUES, 0  # One that holds itself has no end.
            values += 1
            opened.append((event.anchor, values, chars))
        elif isinstance(event, events.CollectionEndEvent):
            anchor, values_before, chars_before = opened.pop()
            sizes[anchor] = values - values_before, chars - chars_before
        if len(opened) > _DEEPEST:
            return f"is nested over {_DEEPEST} levels deep"
        if values > _MOST_VALUES or chars > _MOST_CHARS:
            return f"has over {_MOST_VALUES:,} values or {_MOST_CHARS:,} characters, with its aliases written out"
    return ""


def dump(content: Any) -> str:
    stream = io.StringIO()
    writer = YAML(pure=True)
    writer.width = 4096
    writer.dump(content, stream)
    return stream.getvalue()
