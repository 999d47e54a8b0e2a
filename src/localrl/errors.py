"""The failures that localrl explains to its user. Any other exception is a bug and keeps its traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class InputError(Exception):
    """A recipe, file or argument is wrong. Commands exit with 2."""


class RunError(Exception):
    """The input is fine, but something that the run relies on failed. Commands exit with 1."""


class CheckError(RunError):
    """A build is not the trained model. `result` is what the call would have returned."""

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckError, (str(self), self.result)


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid word, or all of them when none is near."""
    choices = sorted(valid)
    if near := get_close_matches(word, choices, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "It takes none."
