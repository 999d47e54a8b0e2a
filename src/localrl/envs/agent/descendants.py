"""Ends what an agent started, also where that has left the agent's process group or outlived its parent."""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

_MARK = "LOCALRL_EPISODE"


class Descendants:
    """The processes of one episode: those that inherited its `variables`, and all below them or below the agent."""

    def __init__(self) -> None:
        self.variables = {_MARK: secrets.token_hex(16)}
        self._lock = threading.Lock()
        self._roots: list[psutil.Process] = []
        self._kill_group: Callable[[], None] | None = None

    def watch(self, pid: int, kill_group: Callable[[], None]) -> None:
        self._kill_group = kill_group
        with suppress(psutil.Error):
            self._roots = [psutil.Process(pid)]

    def kill(self) -> None:
        """Any thread may call this. They are found first, as a child whose parent has died cannot be traced."""
        with self._lock:
            kill_group, self._kill_group = self._kill_group, None
            if kill_group is None:
                return
            found = self._find()
            kill_group()
            for process in found:
                with suppress(psutil.Error):
                    process.kill()

    def _find(self) -> set[psutil.Process]:
        roots, found = list(self._roots), set[psutil.Process]()
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if (process := psutil.Process(pid)).environ().get(_MARK) == self.variables[_MARK]:
                    roots.append(process)
        for root in roots:
            with suppress(psutil.Error):
                found |= set() if root in found else {root, *root.children(recursive=True)}
        return found
