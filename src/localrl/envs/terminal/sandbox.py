"""What bubblewrap and containers have in common: files go in, commands run, and changed files come out."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tarfile import TarInfo
from typing import Protocol

from localrl.envs.terminal.jobs import Files, SandboxSpec

MB = 2**20
DEEPEST = 200
TOO_DEEP = f"Its folders are nested over {DEEPEST} deep."
TOO_LARGE = "Its files are over env.disk_mb."


@dataclass(frozen=True)
class CommandResult:
    """What a command printed, how it ended, and which files it touched."""

    status: int
    output: bytes
    limit: str = ""
    """The limit that stopped it: time, memory, process, disk or output."""
    created: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)
    """The decoys that it read."""
    written: list[str] = field(default_factory=list)
    walked: bool = False
    """Whether it may have been a search of the whole disk."""

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").replace("\0", "\ufffd")

    @property
    def ok(self) -> bool:
        return not self.status and not self.limit


@dataclass(frozen=True)
class Work:
    """What an episode changed. A name is relative to the work folder, or absolute if it lies outside."""

    files: Files = field(default_factory=dict)
    removed: Collection[str] = ()
    present: Collection[str] = ()
    """Every name that the work folder now holds."""
    originals: Files = field(default_factory=dict)
    """What the image has under those names. Large files stand there without their content."""
    headers: Mapping[str, TarInfo] = field(default_factory=dict)
    """The owners and times of `files`, by absolute path."""
    problem: str = ""
    """Why it could not be collected, which is a loss."""


class Sandbox(ABC):
    """One running sandbox, whose files last until it is closed. No process outlives its command."""

    packages: Sequence[str] = ()
    """Where it sees the trainer's Python packages."""

    @abstractmethod
    def run(self, command: Sequence[str], given: bytes = b"", seconds: float | None = None) -> CommandResult: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The files and links in the work folder."""

    @abstractmethod
    def collect(self, everywhere: bool = False) -> Work:
        """What differs from the start, in the work folder or wherever the task can keep files."""

    @abstractmethod
    def close(self) -> None: ...


class Backend(Protocol):
    """Opens sandboxes."""

    def open(self, spec: SandboxSpec, files: Files, decoys: Collection[str] = (), work: Work | None = None) -> Sandbox:
        """The paths of `files` are absolute. `work` gives what to remove from the image, and the files' headers."""
        ...


@cache
def inside(name: str) -> str:
    return (Path(__file__).with_name("inside") / name).read_text(encoding="utf-8")
