"""The bubblewrap back end, for tasks that have no image and use this machine's programs."""

import json
import re
import secrets
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from localrl import console
from localrl.envs.protocol import EnvFailure
from localrl.envs.terminal.confinement import ADVICE, PYTHON, Confinement, confinements, unconfined
from localrl.envs.terminal.jobs import WORKDIR, Entry, Files, SandboxSpec, as_bytes, text_file
from localrl.envs.terminal.sandbox import MB, TOO_LARGE, CommandResult, Sandbox, Work, inside
from localrl.envs.worker_process import WorkerProcess
from localrl.errors import InputError
from localrl.recipe.environments import TerminalSettings

SITE = f"/localrl/python/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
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


class Bubblewrap:
    """Opens sandboxes, having found once which confinement works on this machine."""

    def __init__(self, settings: TerminalSettings) -> None:
        self._settings = settings
        self._hidden = [Path(source) for source in (settings.tasks, settings.unseen_tasks) if source]
        if settings.sandbox == "unsafe-none":
            console.warn("There is no sandbox: the model's commands run as you, with your files and your network.")
        self._ways = cache(self._find_ways)
        for self._way in range(len(self._ways(WORKDIR))):  # noqa: B020
            try:
                with closing(self.open(SandboxSpec(), {})) as sandbox:
                    result = sandbox.run(["bash", "-c", "python -c 'import json'"])
                if result.ok:
                    return
                problem = result.text.strip()
            except EnvFailure as failure:
                problem = str(failure)
        raise InputError(f"The sandbox does not work here. {problem} {ADVICE}")

    def open(self, spec: SandboxSpec, files: Files, decoys: Collection[str] = (), work: Work | None = None) -> Sandbox:
        """It starts empty, so `work` has nothing to remove."""
        sandbox = Supervised(self._ways(spec.workdir)[self._way], self._settings, spec)
        try:
            sandbox.request("put", files=_python(sandbox.packages) | files, decoys=list(decoys))
        except EnvFailure:
            sandbox.close()
            raise
        return sandbox

    def _find_ways(self, workdir: str) -> list[Confinement]:
        if self._settings.sandbox == "unsafe-none":
            return [unconfined()]
        return confinements(workdir, self._settings.disk_mb * MB, self._hidden)


def _python(packages: Sequence[str]) -> Files:
    """A virtual environment of the sandbox's own, with the packages of the trainer's."""
    return {
        "/localrl/python/pyvenv.cfg": text_file(f"home = {PYTHON.parent}\n"),
        **{f"/localrl/python/bin/{name}": Entry("link", 0, str(PYTHON)) for name in ("python", "python3")},
        "/localrl/python/bin/pytest": text_file('#!/bin/sh\nexec python -P -m pytest "$@"\n', 0o755),
        f"{SITE}/packages.pth": text_file("".join(f"{folder}\n" for folder in packages)),
        "/localrl/home": Entry("folder", 0, ""),
        "/tmp": Entry("folder", 0, ""),
    }


class Supervised(Sandbox):
    """One running sandbox, whose first process is localrl's supervisor."""

    def __init__(self, way: Confinement, settings: TerminalSettings, spec: SandboxSpec) -> None:
        workdir, memory = spec.workdir, spec.memory_mb or settings.memory_mb
        self.packages = way.packages
        self._seconds = settings.command_seconds
        self._variables = _VARIABLES | spec.variables
        self._root = "" if way.arguments else tempfile.mkdtemp(prefix="localrl-")
        places = "|".join(map(re.escape, (workdir, "/tests", "/solution", "/logs", "/localrl")))
        self._places = re.compile(rf"(?<![\w./~*}})-])(?=(?:{places})(?![\w.-]))")
        limits = {"memory": memory * MB, "disk": settings.disk_mb * MB, "processes": settings.processes}
        setup = limits | {
            "root": self._root or "/",
            "workdir": self._root + workdir,
            "user": way.changes_user and _FIRST_USER + secrets.randbelow(_FIRST_USER - 1),
            "own_process_count": way.counts_processes,
        }
        program = [str(PYTHON), "-I", "-S", "-X", "utf8", "-c", inside("supervisor.py"), json.dumps(setup)]
        self._worker = WorkerProcess("The sandbox", [*way.arguments, *program], cwd="/", env={})

    def run(self, command: Sequence[str], given: bytes = b"", seconds: float | None = None) -> CommandResult:
        seconds = seconds or self._seconds
        request = {"command": list(command), "given": given.decode("latin-1"), "variables": self._variables}
        reply = self.request("run", seconds=seconds, **request)
        return CommandResult(**reply | {"output": as_bytes(reply["output"])})

    def names(self) -> list[str]:
        return list(self.request("names"))

    def collect(self, everywhere: bool = False) -> Work:
        if (reply := self.request("collect")) is None:
            return Work(problem=TOO_LARGE)
        return Work(
            {name: Entry(*entry) for name, entry in reply["files"].items()}, reply["removed"], {*reply["present"]}
        )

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
