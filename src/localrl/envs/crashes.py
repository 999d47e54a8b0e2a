"""Says where the user's code raised, and tells an outage from a crash."""

import errno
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
_NETWORK = {"socket", "ssl", "http", "urllib3", "httpx", "httpcore", "aiohttp", "websockets"}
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
            isinstance(cause, socket.gaierror)
            or _CLIENT_OUTAGES & {kind.__name__ for kind in type(cause).__mro__}
            or (isinstance(status, int) and (status == 429 or status >= 500))
        ):
            return True
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    # Any other time-out is a limit that the grader put on running the reply.
    return any(isinstance(one, TimeoutError) for one in seen) and any(map(_was_on_the_network, seen))


def _was_on_the_network(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return getattr(error, "errno", None) == errno.ETIMEDOUT or any(name.split(".")[0] in _NETWORK for name in modules)
