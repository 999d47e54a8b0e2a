"""What earlier episodes saw. A store never changes: consolidation makes the next one."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from localrl.errors import InputError
from localrl.files import read_json, write_json
from localrl.harness.words import keywords

FORMAT = 1
_PLACES_IN_A_HINT = 4


@dataclass(frozen=True)
class Entry:
    kind: Literal["hint", "skill", "mistake", "note"]
    scope: str
    """The world that it is about. Empty means any, and then a hint is a tendency and not a fact."""
    subject: str
    """An item for a hint, and a kind of task for a skill or a mistake."""
    text: str = ""
    place: str = ""
    hits: int = 1
    misses: int = 0
    updated: int = 0
    """The consolidation that last supported it."""

    @property
    def confidence(self) -> float:
        return self.hits / (self.hits + self.misses + 2)


class Experience:
    def __init__(self, entries: Iterable[Entry] = (), generation: int = 0) -> None:
        self.entries = tuple(entries)
        self.generation = generation
        self._lock = threading.Lock()  # Episodes recall from several threads, and a connection's cursors get mixed up.

    @classmethod
    def load(cls, path: Path) -> "Experience":
        content = read_json(path, FORMAT)
        try:
            entries, generation = TypeAdapter(tuple[list[Entry], int]).validate_python(
                (content.get("entries"), content.get("generation"))
            )
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, (("entries", "generation")[int(first["loc"][0])], *first["loc"][1:])))
            raise InputError(f"{path} is not an experience file: {where}: {first['msg']}.") from None
        return cls(entries, generation)

    def save(self, path: Path) -> None:
        write_json(path, FORMAT, {"generation": self.generation, "entries": [asdict(entry) for entry in self.entries]})

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.entries).encode()).hexdigest()[:16]

    def recall(self, query: str, scope: str, limit: int) -> list[str]:
        """Lines that share a word with the query: hints first, then the best matches of the rest."""
        # Each word is quoted, so nothing in a query is read as FTS5 syntax.
        expression = " OR ".join(f'"{word}"' for word in keywords(query))
        if not expression:
            return []
        search = "SELECT rowid FROM entries WHERE entries MATCH ? AND scope IN ('', ?) ORDER BY rank, rowid"
        with self._lock:
            found = [self.entries[row] for (row,) in self._index.execute(search, (expression, scope))]
        hints: dict[tuple[str, str], list[Entry]] = {}
        for entry in found:
            if entry.kind == "hint":
                hints.setdefault((entry.scope, entry.subject), []).append(entry)
        return [*map(_hint_line, hints.values()), *(entry.text for entry in found if entry.kind != "hint")][:limit]

    @cached_property
    def _index(self) -> sqlite3.Connection:
        index = sqlite3.connect(":memory:", check_same_thread=False)
        index.execute("CREATE VIRTUAL TABLE entries USING fts5(words, scope UNINDEXED, tokenize='porter unicode61')")
        index.executemany(
            "INSERT INTO entries (rowid, words, scope) VALUES (?, ?, ?)",
            [(row, e.text if e.kind == "note" else e.subject, e.scope) for row, e in enumerate(self.entries)],
        )
        return index


def _hint_line(hints: list[Entry]) -> str:
    best = sorted(hints, key=lambda hint: -hint.confidence)[:_PLACES_IN_A_HINT]
    return f"{best[0].subject} is {'at' if best[0].scope else 'often at'} {', '.join(hint.place for hint in best)}"
