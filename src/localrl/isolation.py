"""Child processes, which end with this one however it ends.

`isolated` calls a function in one, which can crash, patch libraries or keep GPU memory at no cost here.
Not multiprocessing: its spawn would run the caller's script again, and its fork breaks CUDA.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from localrl.errors import InputError, RunError

T = TypeVar("T")
_STANDARD_ERROR = 2
_SECONDS_TO_EXIT = 30
_GUARD = ("/bin/sh", "-c", "read line; kill -s KILL 0")
"""Kills its process group when its input closes, as that does even if this process is killed."""


@contextmanager
def child(command: Sequence[str], stdin: Any = subprocess.DEVNULL, **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Starts a program. It and all that it starts end with the block, or with this process."""
    nothing = subprocess.DEVNULL
    with (
        subprocess.Popen(_GUARD, stdin=subprocess.PIPE, stdout=nothing, stderr=nothing, process_group=0) as guard,
        subprocess.Popen(command, stdin=stdin, process_group=guard.pid, **options) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(guard.pid, signal.SIGKILL)


def run_child(command: Sequence[str], environment: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a program to its end, and keeps what it prints."""
    pipe = subprocess.PIPE
    with child(command, env=environment, stdout=pipe, stderr=pipe, text=True, errors="replace") as process:
        output, errors = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def isolated(
    function: Callable[..., T],
    *arguments: Any,
    quiet: bool = False,
    minutes: float | None = None,
    variables: dict[str, str] | None = None,
) -> T:
    """Explained errors are raised again here, and any other failure as a `RunError`.

    With `quiet`, what it prints goes to a file, which a failure keeps and names.
    """
    if not quiet:
        return _call(function, arguments, _STANDARD_ERROR, minutes, variables)
    with tempfile.NamedTemporaryFile(prefix="localrl-", suffix=".log", delete=False) as log:
        try:
            result = _call(function, arguments, log.fileno(), minutes, variables)
        except (InputError, RunError) as error:
            raise RunError(f"{error}\nIts output is in {log.name}") from None
    Path(log.name).unlink()
    return result


def _call(
    function: Callable[..., T], arguments: Any, output: int, minutes: float | None, variables: dict[str, str] | None
) -> T:
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((function, arguments)))
        command, environment = [sys.executable, "-P", "-m", __name__, str(exchange)], os.environ | (variables or {})
        try:
            with child(command, stdout=output, stderr=output, env=environment) as process:
                status = process.wait(minutes and 60 * minutes)
        except subprocess.TimeoutExpired:
            raise RunError(f"The process had not ended after {minutes:g} minutes.") from None
        if not (answer := exchange.with_suffix(".answer")).is_file():
            raise RunError(f"The process ended with status {status}.")
        error, result = pickle.loads(answer.read_bytes())
    if error:
        raise error
    value: T = result
    return value


def _answer(exchange: Path) -> None:
    def send(error: Exception | None, result: Any = None) -> None:
        exchange.with_suffix(".answer").write_bytes(pickle.dumps((error, result)))
        last_resort = threading.Timer(_SECONDS_TO_EXIT, os._exit, [0])  # An engine may hang as it shuts down.
        last_resort.daemon = True
        last_resort.start()

    try:
        function, arguments = pickle.loads(exchange.read_bytes())
        send(None, function(*arguments))
    except (InputError, RunError) as error:
        send(error)
    except Exception as error:
        send(RunError(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"))
        raise


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
