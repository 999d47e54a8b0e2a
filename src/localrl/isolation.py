"""Calls a function in a new Python process, which can crash, patch libraries or keep a card's memory at no cost here.

Not multiprocessing: its spawn would run the caller's script again, and its fork breaks CUDA.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from localrl.errors import InputError, RunError

T = TypeVar("T")
_STANDARD_ERROR = 2
_SECONDS_TO_EXIT = 30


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
            seconds = minutes and 60 * minutes
            status = subprocess.call(command, stdout=output, stderr=output, env=environment, timeout=seconds)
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
