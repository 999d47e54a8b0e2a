"""Says where the user's code raised, and tells an outage from a crash."""

import socket
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from localrl.envs.protocol import EnvFailure
from localrl.records import clipped

_NOT_THE_USERS = (
    "<",
    f"{Path(__file__).parents[1]}/",
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
)
_CLIENT_OUTAGES = {"ConnectionError", "Timeout", "TransportError", "APIConnectionError", "ClientConnectionError"}
"""The base classes of requests, httpx, openai and aiohttp, which derive from none of Python's own."""
_LONGEST_MESSAGE = 400


class Crash(Exception):
    """The user's code raised on what it was given."""


@contextmanager
def users_code() -> Iterator[None]:
    """What is raised inside becomes an `EnvFailure` if a service was out of reach, and otherwise a `Crash`."""
    try:
        yield
    except EnvFailure:
        raise
    except (Exception, SystemExit) as error:
        raise (EnvFailure if _is_outage(error) else Crash)(described(error)) from error


def described(error: BaseException) -> str:
    """Its type, the last line that it passed in the user's files, and its message."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)] or frames
    place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {clipped(str(error), _LONGEST_MESSAGE)}"


def _is_outage(error: BaseException) -> bool:
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if (
            isinstance(cause, TimeoutError | socket.gaierror)
            or _CLIENT_OUTAGES & {kind.__name__ for kind in type(cause).__mro__}
            or (isinstance(status, int) and (status == 429 or status >= 500))
        ):
            return True
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return False
