"""Accounts for every field of a row: it is used, it is known to be harmless, or it is named in a note.

A reader gets at an object only through `Reading.open`, and takes the fields that it uses. Whatever is left when the
row is finished is named, so a reader cannot drop a field by not knowing of it.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from localrl.records import Tool

Notes = Counter[str]
"""What was read in another way than it was written, or left unused, and how often."""


@lru_cache(4096)
def key_of(name: str) -> str:
    """`tool_calls`, `toolCalls` and `Tool Calls` are one name."""
    return re.sub(r"[\s_-]+", "", name).lower()


@lru_cache(256)
def _keys_of(names: tuple[str, ...]) -> dict[str, str]:
    return {key_of(name): name for name in names}


HARMLESS = _keys_of(
    (
        *("id", "uuid", "index", "task_id", "trial", "step_id", "session_id", "request_id", "custom_id", "object"),
        *("timestamp", "created", "created_at", "model", "model_name", "model_version", "system_fingerprint"),
        *("usage", "usage_metadata", "metrics", "final_metrics", "logprobs", "service_tier"),
        *("temperature", "top_p", "max_tokens", "max_output_tokens", "stream", "cache_control"),
        *("signature", "thought_signature"),
    )
)
"""Identifiers, times, token counts and sampling settings: no model reads them, and they judge no reply."""


class Fields:
    """The fields of one object that have not been taken yet. A null, or pandas' NaN, is no field."""

    def __init__(self, raw: dict[str, Any], noun: str) -> None:
        self.noun = noun
        self._left: dict[str, tuple[str, Any]] = {}
        self._shadowed: list[str] = []
        self.add(raw)

    def has(self, *names: str) -> bool:
        return not self._left.keys().isdisjoint(_keys_of(names).keys())

    def present(self, *names: str) -> list[str]:
        return [name for key, name in _keys_of(names).items() if key in self._left]

    def first(self, *names: str) -> str:
        """The first of these names whose field holds something, or else the first that is there, or else nothing."""
        return _keys_of(names).get(self._find(names), "")

    def peek(self, *names: str) -> Any:
        return self._left[key][1] if (key := self._find(names)) else None

    def take(self, *names: str) -> Any:
        """The value under the `first` of these names. Any under the others stay."""
        return self._left.pop(key)[1] if (key := self._find(names)) else None

    def drop(self, *names: str) -> None:
        """For fields that are harmless in this kind of object."""
        for name in names:
            self._left.pop(key_of(name), None)

    def unwrap(self, *names: str) -> bool:
        """If one of these fields holds an object, its fields become this object's own."""
        if is_wrapper := isinstance(self.peek(*names), dict):
            self.add(self.take(*names))
        return is_wrapper

    def values(self) -> dict[str, Any]:
        return {name.strip().lower(): value for name, value in self._left.values()}

    def unread(self) -> list[str]:
        left = [name for key, (name, value) in self._left.items() if key not in HARMLESS and not _is_empty(value)]
        return left + self._shadowed

    def lacks(self, problem: str) -> ValueError:
        """What is missing may be under a name that no reader knows."""
        return ValueError(f"{problem} (not read: {', '.join(unread):.200})" if (unread := self.unread()) else problem)

    def add(self, raw: dict[str, Any]) -> None:
        for name, value in raw.items():
            if value is None or value != value:
                continue
            if (earlier := self._left.get(key := key_of(name))) and not _is_empty(earlier[1]):
                if _is_empty(value):
                    continue
                if earlier[1] != value and key != "type" and key not in HARMLESS:
                    self._shadowed.append(earlier[0])
            self._left[key] = name, value

    def _find(self, names: tuple[str, ...]) -> str:
        empty = ""
        for key in _keys_of(names):
            if key in self._left:
                if not _is_empty(self._left[key][1]):
                    return key
                empty = empty or key
        return empty


class Reading:
    """The reading of one row: the objects that were opened, the notes, and what later messages depend on."""

    def __init__(self, notes: Iterable[str] = ()) -> None:
        self.notes: Notes = Counter(notes)
        self.tools: list[Tool] = []
        self.is_padded = False
        """Whether it shows the nulls with which Arrow gives each object the fields of all the others."""
        self.has_tagged_calls = False
        self._opened: list[Fields] = []

    def open(self, raw: Any, noun: str) -> Fields:
        """`noun` is the plural by which a note calls such objects."""
        if isinstance(raw, Fields):
            return raw
        if not isinstance(raw, dict):
            raise ValueError(f"one of its {noun} is not an object")
        self._opened.append(fields := Fields(raw, noun))
        return fields

    def finish(self) -> Notes:
        for fields in self._opened:
            for name in fields.unread():
                part = "column" if fields.noun == "rows" else "field"
                self.notes[f"{fields.noun} whose {part} '{name:.40}' is not used"] += 1
        return +self.notes


def not_read(notes: Notes) -> str:
    """The end of a refusal. A field that no reader knows may be its cause."""
    names = [found[1] for note in notes if (found := re.search(r"'(.*)' is not used", note))]
    return f" (not read: {', '.join(names):.200})" if names else ""


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_empty(value: Any) -> bool:
    return not value and isinstance(value, (str, list, dict))
