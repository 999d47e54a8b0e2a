"""A child process that answers each line of JSON with one: `{"result": ...}` or `{"error": "..."}`."""

import json
import select
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

import psutil

from localrl.envs.protocol import EnvFailure


class WorkerProcess:
    """The trainer's side of such a process. A crash, a hang or an error there raises `EnvFailure`."""

    def __init__(self, name: str, command: Sequence[str], errors: IO[bytes] | None = None, **options: Any) -> None:
        """`name` starts its error messages. A program that prints much needs a file for `errors`, or it would block."""
        self._name = name
        self._lock = threading.Lock()
        pipe = subprocess.PIPE
        self.process: Any = subprocess.Popen(  # In a session of its own, since Ctrl-C is the trainer's to handle.
            command, stdin=pipe, stdout=pipe, stderr=errors or pipe, start_new_session=True, **options
        )
        self._errors: Any = errors or self.process.stderr

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def request(self, content: dict[str, Any], seconds: float, setting: str = "") -> Any:
        """`setting` names what set the time limit."""
        with self._lock:
            try:
                self.process.stdin.write(json.dumps(content).encode() + b"\n")
                self.process.stdin.flush()
                if not select.select([self.process.stdout], [], [], seconds)[0]:
                    self.kill()
                    raise EnvFailure(
                        f"{self._name} gave no answer in {seconds:g} seconds{setting and f' ({setting})'}."
                    )
                reply = json.loads(self.process.stdout.readline())
            except (OSError, ValueError):
                self.kill()
                raise EnvFailure(f"{self._name} stopped. {self._last_error_line()}".strip()) from None
        if "error" in reply:
            raise EnvFailure(f"{self._name} failed: {reply['error']}")
        return reply["result"]

    def close(self, seconds: float = 0) -> None:
        """Closes its input, and gives it that long to clean up and end."""
        if not seconds:
            self.kill()
        with self._lock:
            for stream in (self.process.stdin, self.process.stdout, self._errors):
                with suppress(OSError):
                    stream.close()
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        """Kills it and all that it started."""
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children(recursive=True) if self.alive else ():
                with suppress(psutil.Error):
                    child.kill()
        self.process.kill()
        self.process.wait()

    def _last_error_line(self) -> str:
        if self._errors.closed:
            return ""
        if self._errors.seekable():
            self._errors.seek(0)
        return str(self._errors.read(), errors="replace").strip().rpartition("\n")[2]
