"""What earlier episodes saw. A store never changes: consolidation makes the next one."""

import sqlite3
import threading
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from localrl.errors import InputError
from localrl.files import fingerprint, read_json, read_text, write_json, write_text
from localrl.harness import markdown
from localrl.harness.entries import BestScaffold, Entry
from localrl.harness.words import keywords
from localrl.recipe.scaffold import Scaffold

FORMAT = 1
_PLACES_IN_A_HINT = 4
_MOST_WORDS = 200
_STORED = TypeAdapter(tuple[list[Entry], int, dict[str, BestScaffold]])
_FIELDS = ("entries", "generation", "scaffolds")

Found = tuple[str, list[Entry]]
"""A line of an answer, and the entries that it stands for."""


class Experience:
    """An immutable, searchable store of entries, and the best scaffold for each kind of task."""

    def __init__(
        self, entries: Iterable[Entry] = (), generation: int = 0, scaffolds: Mapping[str, BestScaffold] | None = None
    ) -> None:
        self.entries = tuple(entries)
        self.generation = generation
        self.scaffolds = dict(scaffolds or {})
        self._lock = threading.Lock()  # Episodes recall from several threads, and a connection's cursors get mixed up.

    @classmethod
    def load(cls, path: Path) -> "Experience":
        if path.suffix.lower() in (".md", ".markdown"):
            return cls(*markdown.read(read_text(path), path))
        content = read_json(path, FORMAT)
        content.setdefault("scaffolds", {})
        try:
            return cls(*_STORED.validate_python(tuple(content.get(name) for name in _FIELDS)))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, (_FIELDS[int(first["loc"][0])], *first["loc"][1:])))
            raise InputError(f"{path} is not an experience file: {where}: {first['msg']}.") from None

    def save(self, path: Path) -> None:
        content = _STORED.dump_python((list(self.entries), self.generation, self.scaffolds))
        write_json(path, FORMAT, dict(zip(_FIELDS, content, strict=True)))

    def publish(self, path: Path) -> None:
        """Saves it, with a copy in Markdown beside it for people."""
        write_text(path.with_suffix(".md"), markdown.write(self.entries, self.generation, self.scaffolds))
        self.save(path)

    @property
    def digest(self) -> str:
        return fingerprint(self.entries, sorted(self.scaffolds.items()))

    def with_entries(self, entries: Iterable[Entry]) -> "Experience":
        return Experience(entries, self.generation, self.scaffolds)

    def with_scaffolds(self, kept: Mapping[str, BestScaffold]) -> "Experience":
        return Experience(self.entries, self.generation, self.scaffolds | dict(kept))

    def scaffold_for(self, kind: str) -> Scaffold | None:
        return self.scaffolds.get(kind, BestScaffold()).scaffold

    def recall(self, query: str, scope: str, limit: int, places: Collection[str] = ()) -> list[Found]:
        """Lines that share a word with the query: hints first, then the best matches of the rest.

        With `places`, the kinds of place that there are here, a hint about any other is left out.
        """
        found = [entry for entry in self.search(query, scope) if entry.kind != "solution"]
        hints: dict[tuple[str, str], list[Entry]] = {}
        for entry in found:
            if entry.kind == "hint" and (entry.place in places or not places):
                hints.setdefault((entry.scope, entry.subject), []).append(entry)
        return [*map(_hint_line, hints.values()), *((e.text, [e]) for e in found if e.kind != "hint")][:limit]

    def search(self, query: str, scope: str) -> list[Entry]:
        """The entries that share a word with the query, best first."""
        # Each word is quoted, so nothing in a query is read as FTS5 syntax.
        expression = " OR ".join(f'"{word}"' for word in list(dict.fromkeys(keywords(query)))[:_MOST_WORDS])
        if not expression:
            return []
        search = "SELECT rowid FROM entries WHERE entries MATCH ? AND scope IN ('', ?) ORDER BY rank, rowid"
        with self._lock:
            return [self.entries[row] for (row,) in self._index.execute(search, (expression, scope))]

    @cached_property
    def _index(self) -> sqlite3.Connection:
        index = sqlite3.connect(":memory:", check_same_thread=False)
        index.execute("CREATE VIRTUAL TABLE entries USING fts5(words, scope UNINDEXED, tokenize='porter unicode61')")
        index.executemany(
            "INSERT INTO entries (rowid, words, scope) VALUES (?, ?, ?)",
            [(row, _searched_by(entry), entry.scope) for row, entry in enumerate(self.entries)],
        )
        return index


def _searched_by(entry: Entry) -> str:
    if entry.kind == "solution":
        return entry.text.partition("\n")[0]
    return entry.text if entry.kind == "note" else entry.subject


def _hint_line(hints: list[Entry]) -> Found:
    best = sorted(hints, key=lambda hint: -hint.confidence)[:_PLACES_IN_A_HINT]
    places = ", ".join(hint.place for hint in best)
    return f"{best[0].subject} is {'at' if best[0].scope else 'often at'} {places}", best
