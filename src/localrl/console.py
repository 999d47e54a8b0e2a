"""Notices and progress bars. They go to standard error, which leaves standard output to results."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_EVERY_SECONDS = 20

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def plain(text: str) -> str:
    """Data must not steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(text: str) -> None:
    _console.print(text, soft_wrap=True)


def warn(text: str) -> None:
    _console.print(f"warning: {text}", style="yellow", soft_wrap=True)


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
        task = bar.add_task(title, total=total, completed=done, status="")

        def advance(count: int, status: str) -> None:
            nonlocal finished, logged
            finished += count
            bar.update(task, completed=finished, status=status)
            now = time.monotonic()
            if not live and (finished >= total or now - logged >= LOG_EVERY_SECONDS):
                logged = now
                left = (now - started) / max(finished - done, 1) * (total - finished)
                estimate = f", {left // 60:.0f}:{int(left % 60):02d} left" if finished - done >= at_once else ""
                say(f"{title} {finished}/{total}{estimate}  {status}".rstrip())

        yield advance
