"""The trainer's side of the processes that run the user's class. A crash or a hang there costs one episode."""

import operator
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from localrl.envs.protocol import Unresponsive

IMPORTED = 0
"""The handle of what the worker took from the file. The objects that a process keeps are numbered on from it."""
_SECONDS_TO_IMPORT = 120
_STANDARD_ERROR = 2


class ForkServer:
    """Starts a worker that imports a file, on first use, and has it fork a process for each piece of work."""

    def __init__(
        self,
        file: str,
        module: str,
        factory: str,
        timeout: float,
        variables: dict[str, str] | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        """`preload` names modules that each fork would otherwise have to import."""
        # The order of a set is part of a task, on resuming too.
        self._environment = {"PYTHONHASHSEED": "0"} | os.environ | (variables or {})
        self._arguments = (file, module, factory, *preload)
        self._timeout = timeout
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self) -> "EpisodeProcess":
        ours, theirs = socket.socketpair()
        with self._lock, theirs, suppress(OSError):  # A worker that has died is noticed by what waits for it.
            if self._running is None or self._running[0].poll() is not None:
                self.close()
                self._running = self._start()
            socket.send_fds(self._running[1], [b"."], [theirs.fileno()])
        return EpisodeProcess(Connection(ours.detach()), self._timeout)

    def close(self) -> None:
        if self._running:
            (worker, control), self._running = self._running, None
            control.close()
            with suppress(subprocess.TimeoutExpired):
                worker.wait(5)
            worker.kill()
            worker.wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "localrl.envs.own.worker", str(theirs.fileno()), *self._arguments]
            worker = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=[theirs.fileno()],
                env=self._environment,
                start_new_session=True,  # Ctrl-C is the trainer's to handle.
            )
        return worker, control


class EpisodeProcess:
    """A connection to the process that holds one episode's objects, and applies functions to them."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._pid = 0
        self._pid = self._receive(timeout + _SECONDS_TO_IMPORT)

    @property
    def pid(self) -> int:
        """0 once it has been killed."""
        return self._pid

    def apply(self, function: Callable[..., Any], handle: int, *arguments: Any, keep: bool = False) -> Any:
        """With `keep`, or where it cannot be copied, the result is a `Remote`."""
        return self.call(function, handle, arguments, {}, keep)

    def call(self, function: Callable[..., Any], handle: int, arguments: Any, keywords: Any, keep: bool) -> Any:
        with suppress(OSError):
            self._connection.send((function, handle, arguments, keywords, keep))
        kind, content = self._receive(self._timeout)
        if kind == "error":
            raise content
        return Remote(self, content) if kind == "handle" else content

    def allow_imports(self) -> None:
        """For work of ours that loads a library, which is not to be held against `env.timeout`."""
        self._timeout += _SECONDS_TO_IMPORT

    def close(self) -> None:
        self._connection.close()

    def kill(self) -> None:
        """Ends it and all that it started. Any thread may call this."""
        pid, self._pid = self._pid, 0
        if pid:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)

    def _receive(self, seconds: float) -> Any:
        try:
            if self._connection.poll(seconds):
                return self._connection.recv()
            problem = f"The environment gave no answer in {self._timeout:g} seconds (env.timeout)."
        except (EOFError, OSError):
            problem = "The environment's process ended."
        self.close()
        self.kill()
        raise Unresponsive(problem)


class Remote:
    """A proxy for an object in an episode's process. Its attributes come back as copies, where they can."""

    def __init__(self, process: EpisodeProcess, handle: int) -> None:
        self._remote = process, handle

    def __getattr__(self, name: str) -> Any:
        return self._remote[0].apply(getattr, self._remote[1], name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._remote[0].call(operator.call, self._remote[1], arguments, keywords, keep=False)

    def __getitem__(self, key: Any) -> Any:
        return self._remote[0].apply(operator.getitem, self._remote[1], key)

    def __iter__(self) -> Iterator[Any]:
        items = self._remote[0].apply(list, self._remote[1])
        return iter(items) if isinstance(items, list) else map(items.__getitem__, range(items.__getattr__("__len__")()))

    def __bool__(self) -> bool:
        return bool(self._remote[0].apply(bool, self._remote[1]))
