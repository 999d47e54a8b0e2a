"""A terminal task, whatever form it came in."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from localrl.envs.protocol import EnvFailure
from localrl.errors import InputError
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action

WORKDIR = "/app"
RESERVED = re.compile(r"/(?:tests|solution|logs/verifier|localrl|proc|sys|dev)(?:/|$)|/logs$")
"""Places from which no file of the agent's reaches the tests."""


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
    return {posixpath.join(folder, name): entry for name, entry in files.items()}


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

    @property
    def test_names(self) -> list[str]:
        return list(self.tests) if isinstance(self.tests, dict) else []


@dataclass(frozen=True)
class ImageSource:
    """An image to pull by `name`, or to build from the Dockerfile in `context`."""

    name: str
    context: Path | None
    seconds: float


@dataclass(frozen=True)
class SandboxSpec:
    """What a task asks of the sandbox of its agent, or of its tests."""

    workdir: str = WORKDIR
    """Empty for that of an image that is not built yet."""
    variables: dict[str, str] = field(default_factory=dict)
    memory_mb: int | None = None
    image: str = ""
    """The id of the image, once it is built. The fields from here on are for containers alone."""
    user: str = ""
    network: bool = False
    cpus: float | None = None
    file_mb: int | None = None
    processes: int = 0
    """A limit that replaces `env.processes`, if it is higher."""


@dataclass(frozen=True)
class TerminalTask:
    """A terminal task, whose contents are read on demand."""

    instruction: str
    contents: Callable[[], Contents]
    """Read when it is played, as a task may hold a whole repository."""
    agent: SandboxSpec = SandboxSpec()
    verifier: SandboxSpec = SandboxSpec()
    image: ImageSource | None = None
    solution_variables: dict[str, str] = field(default_factory=dict)
    lacks_network: bool = False
    """Whether it asks for a network that the user has not allowed."""
    agent_seconds: float | None = None
    """The time that an episode's commands may take in all."""
    test_seconds: float | None = None

    def read(self) -> Contents:
        try:
            return self.contents()
        except (OSError, ValueError, InputError) as error:
            raise EnvFailure(f"The task's files cannot be read: {error}") from None

    def seconds_to_test(self, settings: TerminalSettings) -> float:
        return self.test_seconds or settings.test_seconds or 60.0
