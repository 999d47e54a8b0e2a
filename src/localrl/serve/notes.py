"""What a served model notes. Each user has notes of their own, which `recall` searches beside the run's experience."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from localrl.envs.protocol import Perceive
from localrl.harness.entries import Entry
from localrl.harness.experience import Experience
from localrl.harness.workspace import Workspace
from localrl.recipe.harness import HarnessSettings
from localrl.records import Action, Turn
from localrl.runs.redaction import Redactor

LONGEST_NOTE = 1000
MOST_INDEXES = 32
"""Of the users who asked last. Another's is built again."""


class Notes(Protocol):
    """A store of each user's notes."""

    def note(self, user: str, scope: str, text: str) -> None: ...

    def experience(self, user: str) -> Experience: ...


def with_notes(learned: Experience, notes: Sequence[Entry]) -> Experience:
    return learned.with_entries({entry.key: entry for entry in (*learned.entries, *notes)}.values())


class MemoryNotes:
    """Notes that last until the server stops: the latest `capacity` of each of the latest `users`."""

    def __init__(self, learned: Experience, redact: Redactor, capacity: int, users: int) -> None:
        self._learned, self._redact, self._capacity, self._users = learned, redact, capacity, users
        self._notes: OrderedDict[str, tuple[Entry, ...]] = OrderedDict()
        self._indexed = lru_cache(MOST_INDEXES)(lambda notes: with_notes(learned, notes))
        self._lock = threading.Lock()

    def note(self, user: str, scope: str, text: str) -> None:
        new = Entry.note(scope, " ".join(self._redact.keys_only(text)[:LONGEST_NOTE].split()))
        with self._lock:
            self._notes[user] = (*(old for old in self._notes.pop(user, ()) if old != new), new)[-self._capacity :]
            if len(self._notes) > self._users:
                self._notes.popitem(last=False)

    def experience(self, user: str) -> Experience:
        with self._lock:
            if user not in self._notes:
                return self._learned
            self._notes.move_to_end(user)
            return self._indexed(self._notes[user])


class ServedWorkspace(Workspace):
    """The workspace of a served conversation. No consolidation follows a reply, so a note counts at once."""

    def __init__(self, settings: HarnessSettings, perceive: Perceive, notes: Notes, user: str) -> None:
        super().__init__(settings, notes.experience(user), perceive)
        self._store, self._user = notes, user

    def call(self, action: Action, in_view: Sequence[Turn]) -> tuple[str, bool]:
        if action.name == "note":
            self._store.note(self._user, self.belief.scope, action.argument)
        self._experience = self._store.experience(self._user)
        return super().call(action, in_view)
