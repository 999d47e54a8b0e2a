"""The trainer's side of a worker process."""

import json
import select
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any

from localrl.envs.protocol import EnvFailure


class Worker:
    def __init__(self, timeout: float, translations: str) -> None:
        self.games = 0
        self._timeout = timeout
        self._lock = threading.Lock()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "localrl.envs.alfworld.worker", translations],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,  # Ctrl-C is the trainer's to handle.
        )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def ask(self, **request: Any) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        with self._lock:
            try:
                print(json.dumps(request), file=self.process.stdin, flush=True)
                if not select.select([self.process.stdout], [], [], self._timeout)[0]:
                    self._kill()
                    raise EnvFailure(f"ALFWorld gave no answer in {self._timeout:g} seconds (env.timeout).")
                reply: dict[str, Any] = json.loads(self.process.stdout.readline())
            except (OSError, ValueError):
                self._kill()
                raise EnvFailure(f"The ALFWorld worker stopped. {self._last_words()}".strip()) from None
        if "error" in reply:
            raise EnvFailure(f"ALFWorld failed: {reply['error']}")
        return reply

    def close(self) -> None:
        self._kill()
        with self._lock:
            self._errors.close()
            for pipe in filter(None, (self.process.stdin, self.process.stdout)):
                with suppress(BrokenPipeError):
                    pipe.close()

    def _kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _last_words(self) -> str:
        if self._errors.closed:
            return ""
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
