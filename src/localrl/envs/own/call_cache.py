"""Runs a read-only call once for all the episodes of a task that are being played together."""

import json
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from localrl.envs.protocol import StepResult
from localrl.records import Action, Task


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: StepResult | None = None


class _Entries(dict[str, _Entry]):
    """One task's results. A plain dict cannot be weakly referenced."""


class CallCache:
    """An environment's cached results. A task's are dropped when its last open episode closes, so none grows stale."""

    def __init__(self, read_only: Collection[str]) -> None:
        self._read_only = read_only
        self._lock = threading.Lock()
        self._tasks: WeakValueDictionary[tuple[str, ...], _Entries] = WeakValueDictionary()

    def for_episode(self, task: Task, opening: str) -> "EpisodeCache":
        """Logs that open alike have one id, though their other columns may name different customers."""
        key = (task.id, repr(task.row), opening)
        with self._lock:
            return EpisodeCache(self._read_only, self._tasks.setdefault(key, _Entries()))


class EpisodeCache:
    """One episode's view. It shares a result only with episodes that had made the same other calls before it."""

    def __init__(self, read_only: Collection[str], entries: _Entries) -> None:
        self._read_only, self._entries = read_only, entries
        self._writes: list[object] = []

    def step(self, action: Action, run: Callable[[Action], StepResult]) -> StepResult:
        """An error is never kept, as it may pass."""
        call = [action.name, action.arguments]
        if action.name not in self._read_only:
            self._writes.append(call)
            return run(action)
        entry = self._entries.setdefault(json.dumps([*self._writes, call], sort_keys=True), _Entry())
        with entry.lock:
            result = entry.result or run(action)
            entry.result = result if result.valid and not result.done else None
        return result

    def close(self) -> None:
        self._entries = _Entries()
