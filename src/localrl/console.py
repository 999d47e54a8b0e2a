"""All that is printed. Notices and progress bars go to standard error, which leaves standard output to results.

Control characters are shown as text, so that a cell, an exception or a server's error cannot steer the terminal.
"""

import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

LOG_EVERY_SECONDS = 20

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _PlainConsole(Console):
    """A console that reads no markup in any string, table cells included."""

    def __init__(self, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(plain(text), **options)


_console = _PlainConsole(stderr=True)


def plain(text: str) -> str:
    """Escapes control characters."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def show(result: str | Table) -> None:
    """Prints to standard output."""
    if isinstance(result, str):
        print(plain(result))
    else:
        _PlainConsole(stderr=False).print(result)


def say(text: str) -> None:
    _console.print(text, soft_wrap=True)


def warn(text: str) -> None:
    _console.print(f"warning: {text}", style="yellow", soft_wrap=True)


def say_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """It has the form of `sys.excepthook`."""
    say("".join(traceback.format_exception(kind, error, trace)).rstrip())


@contextmanager
def progress(title: str, total: int, done: int = 0, at_once: int = 1) -> Iterator[Callable[[int, str], None]]:
    """Yields `advance(count, status)`. A log file gets a line now and then in place of the bar.

    Where `at_once` items are worked on together, the time of the first few says little of the rest.
    """
    live = _console.is_terminal or _console.is_jupyter
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
    )
    started = logged = time.monotonic()
    finished = done
    # One step can take minutes, and Rich estimates from the last 30 seconds unless told otherwise.
    with Progress(*columns, console=_console, disable=not live, speed_estimate_period=3600) as bar:
        task = bar.add_task(plain(title), total=total, completed=done, status="")

        def advance(count: int, status: str) -> None:
            nonlocal finished, logged
            finished += count
            bar.update(task, completed=finished, status=plain(status))
            now = time.monotonic()
            if not live and (finished >= total or now - logged >= LOG_EVERY_SECONDS):
                logged = now
                left = (now - started) / max(finished - done, 1) * (total - finished)
                estimate = f", {left // 60:.0f}:{int(left % 60):02d} left" if finished - done >= at_once else ""
                say(f"{title} {finished}/{total}{estimate}  {status}".rstrip())

        yield advance
