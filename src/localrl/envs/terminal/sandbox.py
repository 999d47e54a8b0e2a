"""The trainer's side of a sandbox: files go in, commands run, and changed files come out."""

import json
import re
import secrets
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from localrl import console
from localrl.envs.protocol import EnvFailure
from localrl.envs.terminal.confinement import ADVICE, PYTHON, Confinement, confinements, unconfined
from localrl.envs.terminal.jobs import WORKDIR, Entry, Files, as_bytes, text_file
from localrl.envs.worker_process import WorkerProcess
from localrl.errors import InputError
from localrl.recipe.environments import TerminalSettings

SITE = f"/localrl/python/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
_MB = 2**20
_GRACE_SECONDS = 60
_FIRST_USER = 2**30
_VARIABLES = {
    "PATH": "/localrl/python/bin:/usr/local/bin:/usr/bin:/bin",
    "HOME": "/localrl/home",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
}


@dataclass(frozen=True)
class CommandResult:
    """What a command printed, how it ended, and which files it touched."""

    status: int
    output: bytes
    limit: str
    """The limit that stopped it: time, memory, process, disk or output."""
    created: list[str]
    changed: list[str]
    removed: list[str]
    read: list[str]
    """The decoys that it read."""
    written: list[str]
    walked: bool
    """Whether it listed the root, as a search of the whole disk does."""

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").replace("\0", "\ufffd")

    @property
    def ok(self) -> bool:
        return not self.status and not self.limit


@cache
def inside(name: str) -> str:
    return (Path(__file__).with_name("inside") / f"{name}.py").read_text(encoding="utf-8")


class Sandboxes:
    """Opens sandboxes, having found once which confinement works on this machine."""

    def __init__(self, settings: TerminalSettings) -> None:
        self._settings = settings
        self._hidden = [Path(source) for source in (settings.tasks, settings.unseen_tasks) if source]
        if not sys.platform.startswith("linux"):
            raise InputError("env.name=terminal needs Linux. On Windows, WSL 2 will do.")
        if settings.sandbox == "unsafe-none":
            console.warn("There is no sandbox: the model's commands run as you, with your files and your network.")
        self._ways = cache(self._find_ways)
        for self._way in range(len(self._ways(WORKDIR))):  # noqa: B020
            try:
                with closing(self.open(WORKDIR, {})) as sandbox:
                    result = sandbox.run(["bash", "-c", "python -c 'import json'"])
                if result.ok:
                    return
                problem = result.text.strip()
            except EnvFailure as failure:
                problem = str(failure)
        raise InputError(f"The sandbox does not work here. {problem} {ADVICE}")

    def open(self, workdir: str, files: Files, decoys: Sequence[str] = (), variables: Any = ()) -> "Sandbox":
        """The paths of `files` are absolute."""
        sandbox = Sandbox(self._ways(workdir)[self._way], self._settings, workdir, dict(variables))
        try:
            sandbox.request("put", files=_python(sandbox.packages) | files, decoys=list(decoys))
        except EnvFailure:
            sandbox.close()
            raise
        return sandbox

    def _find_ways(self, workdir: str) -> list[Confinement]:
        if self._settings.sandbox == "unsafe-none":
            return [unconfined()]
        return confinements(workdir, self._settings.disk_mb * _MB, self._hidden)


def _python(packages: list[str]) -> Files:
    """A virtual environment of the sandbox's own, with the packages of the trainer's."""
    return {
        "/localrl/python/pyvenv.cfg": text_file(f"home = {PYTHON.parent}\n"),
        **{f"/localrl/python/bin/{name}": Entry("link", 0, str(PYTHON)) for name in ("python", "python3")},
        "/localrl/python/bin/pytest": text_file('#!/bin/sh\nexec python -P -m pytest "$@"\n', 0o755),
        f"{SITE}/packages.pth": text_file("".join(f"{folder}\n" for folder in packages)),
        "/localrl/home": Entry("folder", 0, ""),
        "/tmp": Entry("folder", 0, ""),
    }


class Sandbox:
    """One running sandbox, whose files last until it is closed."""

    def __init__(self, way: Confinement, settings: TerminalSettings, workdir: str, variables: dict[str, str]) -> None:
        self.packages = way.packages
        self._seconds = settings.command_seconds
        self._variables = _VARIABLES | variables
        self._root = "" if way.arguments else tempfile.mkdtemp(prefix="localrl-")
        places = "|".join(map(re.escape, (workdir, "/tests", "/solution", "/logs", "/localrl")))
        self._places = re.compile(rf"(?<![\w./~*}})-])(?=(?:{places})(?![\w.-]))")
        limits = {"memory": settings.memory_mb * _MB, "disk": settings.disk_mb * _MB, "processes": settings.processes}
        setup = limits | {
            "root": self._root or "/",
            "workdir": self._root + workdir,
            "user": way.changes_user and _FIRST_USER + secrets.randbelow(_FIRST_USER - 1),
            "own_process_count": way.counts_processes,
        }
        program = [str(PYTHON), "-I", "-S", "-X", "utf8", "-c", inside("supervisor"), json.dumps(setup)]
        self._worker = WorkerProcess("The sandbox", [*way.arguments, *program], cwd="/", env={})

    def run(self, command: Sequence[str], given: bytes = b"", seconds: float | None = None) -> CommandResult:
        seconds = seconds or self._seconds
        request = {"command": list(command), "given": given.decode("latin-1"), "variables": self._variables}
        reply = self.request("run", seconds=seconds, **request)
        return CommandResult(**reply | {"output": as_bytes(reply["output"])})

    def request(self, do: str, **request: Any) -> Any:
        seconds = request.get("seconds", 0) + _GRACE_SECONDS
        return self._moved(self._worker.request(self._moved(request, inward=True) | {"do": do}, seconds), inward=False)

    def close(self) -> None:
        self._worker.close(_GRACE_SECONDS)

    def _moved(self, content: Any, inward: bool) -> Any:
        """With no sandbox, the task's folders lie in a temporary one, and their paths are rewritten in all text."""
        if not self._root:
            return content
        if isinstance(content, dict):
            return {self._moved(key, inward): self._moved(value, inward) for key, value in content.items()}
        if isinstance(content, list | tuple):
            return [self._moved(item, inward) for item in content]
        if not isinstance(content, str) or "\0" in content:
            return content
        return self._places.sub(self._root, content) if inward else content.replace(self._root, "")
