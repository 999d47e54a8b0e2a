"""Imports a file once, and forks a process for each episode.

It ends when its socket closes, and takes its children with it, so nothing outlives a killed run.
"""

import gc
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from localrl.envs.own.instance import warm_up
from localrl.recipe.importing import import_as


def main(descriptor: str, file: str, module: str, name: str, *preload: str) -> None:
    control, children = socket.socket(fileno=int(descriptor)), set[int]()
    control.set_inheritable(False)
    for needed in preload:
        import_module(needed)
    whole = import_as(Path(file), module)
    imported = getattr(whole, name) if name else whole
    warm_up()
    gc.freeze()  # A child's collector would otherwise touch, and so copy, every page.
    try:
        while received := socket.recv_fds(control, 1, 1)[1]:
            os.set_inheritable(received[0], False)
            if not (child := os.fork()):
                try:
                    control.close()
                    os.setsid()
                    _serve(Connection(received[0]), [imported])
                    sys.stdout.flush()
                finally:
                    os.killpg(0, signal.SIGKILL)
            os.close(received[0])
            children = {pid for pid in children if not os.waitpid(pid, os.WNOHANG)[0]} | {child}
    finally:
        for pid in children:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


def _serve(connection: Connection, kept: list[Any]) -> None:
    """Applies functions to the objects that it keeps. A result that cannot be copied is kept too."""
    connection.send(os.getpid())
    with suppress(EOFError, OSError):
        while True:
            function, handle, arguments, keywords, keep = connection.recv()
            try:
                value = function(kept[handle], *arguments, **keywords)
                copy = None if keep or callable(value) else _pickled(("value", value))
                if copy is None:
                    kept.append(value)
                connection.send_bytes(copy or pickle.dumps(("handle", len(kept) - 1)))
            except Exception as error:
                plain = RuntimeError(f"{type(error).__name__}: {error}")
                connection.send_bytes(_pickled(("error", error)) or pickle.dumps(("error", plain)))
    kept.clear()  # So that the instance's temporary files go.


def _pickled(content: Any) -> bytes | None:
    try:
        pickle.loads(copy := pickle.dumps(content))
    except Exception:
        return None
    return copy


if __name__ == "__main__":
    main(*sys.argv[1:])
