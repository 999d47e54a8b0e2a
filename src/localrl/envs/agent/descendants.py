"""Ends what an agent started, also where that has left the agent's process group or outlived its parent."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import psutil

_MARK = "LOCALRL_EPISODE"


class Descendants:
    """The processes of one episode: those that inherited its `variables`, and all below them or below the agent."""

    def __init__(self) -> None:
        self.variables = {_MARK: secrets.token_hex(16)}
        self._older = set(psutil.pids())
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

    def _find(self) -> list[psutil.Process]:
        """Reading every process of the machine would take as long as a short episode."""
        found = [root for root in self._roots if root.is_running()]
        children = defaultdict[int, list[psutil.Process]](list)
        for pid in set(psutil.pids()) - self._older:
            with suppress(psutil.Error, OSError):
                children[(process := psutil.Process(pid)).ppid()].append(process)
                if process.environ().get(_MARK) == self.variables[_MARK]:
                    found.append(process)
        for parent in found:  # It grows as it is read.
            found += children.pop(parent.pid, [])
        return found
