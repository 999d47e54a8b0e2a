"""Turns failures into messages and exit statuses."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import NoReturn

import typer

from localrl import console
from localrl.errors import InputError, RunError

_MEMORY_ADVICE = (
    "Close other programs that use it, or set model.gradient_checkpointing=true, and the run resumes. "
    "`localrl plan` names other settings, which may need a new run."
)
_TORCH_SHORT_WRITE = ("PytorchStreamWriter failed writing", "] . unexpected pos ")
"""All that `torch.save` says when it is given a path, as in transformers' trainer."""


@contextmanager
def explained(resumable: bool = False) -> Iterator[None]:
    """Also sends whatever libraries print to standard error."""
    again = " The same command resumes from the last checkpoint." if resumable else ""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError as error:
        _exit(2, f"error: {error}")
    except RunError as error:
        _exit(1, f"error: {error}")
    except KeyboardInterrupt:
        _exit(1, f"Stopped.{again}")
    except Exception as error:
        if _disk_is_full(error):
            _exit(1, f"error: the disk is full. Free some space.{again}")
        if type(error).__name__ == "OutOfMemoryError":  # By name, as importing torch here would slow every command.
            _exit(1, f"error: the GPU is out of memory. {_MEMORY_ADVICE}")
        if isinstance(error, PermissionError):
            _exit(1, f"error: permission denied: {error.filename}")
        sys.excepthook = console.say_traceback
        raise


def _disk_is_full(error: BaseException | None) -> bool:
    """Native writers, such as torch's and safetensors', report it only in their text or in a chained error."""
    if error is None:
        return False
    signs = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), *_TORCH_SHORT_WRITE)
    return any(sign in str(error) for sign in signs) or _disk_is_full(error.__context__)


def _exit(status: int, message: str) -> NoReturn:
    console.say(message)
    raise typer.Exit(status)
