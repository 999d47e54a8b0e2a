"""A terminal task, whatever form it came in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from localrl.records import Action

WORKDIR = "/app"


class Entry(NamedTuple):
    """A file, folder or link in a sandbox."""

    kind: Literal["file", "folder", "link"]
    mode: int
    content: str
    """A file's bytes, a character each, or a link's target."""


Files = dict[str, Entry]


def text_file(text: str, mode: int = 0o644) -> Entry:
    return Entry("file", mode, text.encode().decode("latin-1"))


def as_bytes(content: str) -> bytes:
    return content.encode("latin-1")


def under(folder: str, files: Files) -> Files:
    return {f"{folder}/{name}": entry for name, entry in files.items()}


@dataclass(frozen=True)
class FunctionTests:
    """Tests in Python that call the functions `names` of the file `path`, and pass if they raise nothing."""

    path: str
    names: list[str]
    tests: str
    setup: str = ""
    """The task's own code that the tests need."""


@dataclass(frozen=True)
class Contents:
    """A task's starting files, its tests and its solution."""

    files: Files
    """The work folder at the start."""
    tests: Files | FunctionTests
    solution: Files = field(default_factory=dict)
    """With `solve.sh`, if it has one."""
    moves: list[Action] = field(default_factory=list)
    """A demonstration."""


@dataclass(frozen=True)
class TerminalTask:
    """A terminal task, whose contents are read on demand."""

    instruction: str
    contents: Callable[[], Contents]
    """Read when it is played, as a task may hold a whole repository."""
    workdir: str = WORKDIR
    variables: dict[str, str] = field(default_factory=dict)
    test_seconds: float | None = None
