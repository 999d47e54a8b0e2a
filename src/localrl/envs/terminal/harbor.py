"""Reads task folders in Harbor's layout."""

import os
import posixpath
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from localrl.envs.terminal.jobs import (
    RESERVED,
    WORKDIR,
    Contents,
    Entry,
    Files,
    ImageSource,
    SandboxSpec,
    TerminalTask,
    as_bytes,
    text_file,
)
from localrl.envs.terminal.sandbox import MB
from localrl.envs.terminal.task_config import PhaseTable, TaskConfig, read_config, variables
from localrl.errors import InputError
from localrl.files import open_text
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action, Task

_MARKS = ("instruction.md", "task.toml")
_TEST_SECONDS = 600.0
_TEST_PROCESSES = 2048
"""Installers start threads by the number of cores."""
_CANARIES = re.compile(r"(?i)\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*")
_MACHINES_OWN = re.compile(r"/(?:$|(?:bin|sbin|lib\w*|etc|logs|usr(?!/src/))(?:/|$))")


def task_folders(top: Path) -> list[Path]:
    found, visited = [], set()
    for folder, inner, names in os.walk(top, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            inner.clear()
        elif any(name.lower() in _MARKS for name in names):
            found.append(Path(folder))
            inner.clear()
        visited.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith("."))
    return found


def read_folders(top: Path, settings: TerminalSettings) -> tuple[dict[Task, TerminalTask], dict[str, str]]:
    """The tasks that can be run, and for each of the others, by id, the reason that it cannot."""
    jobs, refused = {}, {}
    for folder in task_folders(top):
        name = f"{top.name}/{folder.relative_to(top).as_posix() if folder != top else top.name}"
        try:
            _require_own_files(folder, top)
            config = read_config(_text(folder / "task.toml"))
            jobs[Task(name, str(config.metadata.get("category", "task")))] = _job(folder, config, settings)
        except (ValueError, OSError, InputError) as error:
            refused[name] = f"{str(error).rstrip('.')}."
    return jobs, refused


def _require_own_files(folder: Path, top: Path) -> None:
    """Through a link, a downloaded task could take any of the user's files into its prompt or its sandbox."""
    is_built = (folder / "environment/Dockerfile").is_file()
    for name in ("instruction.md", *([] if is_built else ["environment"])):
        real = Path(os.path.realpath(folder / name))
        if not any(real.is_relative_to(own.resolve()) for own in (folder, top)):
            raise ValueError(f"its {name} is a link to {real}, outside the tasks. If that is meant, put a copy there")


def _job(folder: Path, config: TaskConfig, settings: TerminalSettings) -> TerminalTask:
    environment, table = folder / "environment", config.environment
    if composed := sorted(environment.glob("*compose.y*ml")):
        raise ValueError(f"it has {composed[0].name}, and localrl runs one container for a task")
    if not (folder / "tests/test.sh").is_file():
        raise ValueError("it has no tests/test.sh")
    if not (instruction := _CANARIES.sub("", _text(folder / "instruction.md")).strip()):
        raise ValueError("its instruction.md is empty")
    has_dockerfile, image = (environment / "Dockerfile").is_file(), None
    if table.docker_image or has_dockerfile:
        context = None if table.docker_image else environment
        image = ImageSource(table.docker_image or "", context, table.build_timeout_sec)
    else:
        _require_no_container(config, settings)
    copied = [folder / "tests", folder / "solution", *([] if has_dockerfile else [environment])]
    if (size := sum(path.lstat().st_size for top in copied for path in top.rglob("*"))) > settings.disk_mb * MB:
        raise ValueError(f"it holds {size / MB:.0f} MB, which is over env.disk_mb")
    workdir = posixpath.normpath(table.workdir) if table.workdir else "" if image else WORKDIR
    shared = SandboxSpec(workdir, variables(table.env, "environment.env"), table.memory_mb, cpus=table.cpus)
    asks_network = (config.agent.network_mode or table.network_mode) == "public"
    return TerminalTask(
        instruction,
        partial(_contents, folder, has_dockerfile),
        agent=replace(
            shared,
            user=_user(config.agent),
            network=asks_network and settings.allow_network,
            file_mb=table.storage_mb or settings.disk_mb,
        ),
        verifier=replace(
            shared,
            variables=shared.variables | variables(config.verifier.env, "verifier.env"),
            user=_user(config.verifier),
            network=(config.verifier.network_mode or table.network_mode) != "no-network",
            file_mb=table.storage_mb,
            processes=_TEST_PROCESSES,
        ),
        image=image,
        solution_variables=variables(config.solution.env, "solution.env"),
        lacks_network=asks_network and not settings.allow_network,
        agent_seconds=config.agent.timeout_sec,
        test_seconds=config.verifier.timeout_sec or settings.test_seconds or _TEST_SECONDS,
    )


def _require_no_container(config: TaskConfig, settings: TerminalSettings) -> None:
    table, phases = config.environment, (config.agent, config.verifier)
    workdir = posixpath.normpath(table.workdir or WORKDIR)
    needs = {
        "cpus": table.cpus,
        "a user": any(map(_user, phases)),
        "a network": any((phase.network_mode or table.network_mode) == "public" for phase in phases),
        "a storage_mb over env.disk_mb": (table.storage_mb or 0) > settings.disk_mb,
        f"the workdir {workdir}": _MACHINES_OWN.match(workdir) or RESERVED.match(workdir),
    }
    if asked := [name for name, is_asked in needs.items() if is_asked]:
        raise ValueError(f"task.toml asks for {' and '.join(asked)}, so it needs a Dockerfile or a docker_image")


def _user(phase: PhaseTable) -> str:
    return "" if phase.user is None else str(phase.user)


def _contents(folder: Path, has_dockerfile: bool) -> Contents:
    files = {} if has_dockerfile else _entries(folder / "environment")
    solution, moves = _entries(folder / "solution"), []
    if "solve.sh" not in solution:
        solution = {}
    elif "/solution/" not in (script := as_bytes(solution["solve.sh"].content).decode(errors="replace")):
        moves = [Action("shell", {"command": script.strip()})] if len(solution) == 1 else []
    return Contents(files, _entries(folder / "tests"), solution, moves)


def _entries(folder: Path) -> Files:
    paths = (path for path in sorted(folder.rglob("*")) if "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): _entry(path) for path in paths}


def _entry(path: Path) -> Entry:
    if path.is_symlink():
        return Entry("link", 0, str(path.readlink()))
    if not path.is_file():
        return Entry("folder", 0, "")
    if path.name in ("test.sh", "solve.sh"):  # Bash reads neither a byte-order mark nor CRLF.
        return text_file(_text(path), 0o755)
    return Entry("file", 0o755 if path.stat().st_mode & 0o100 else 0o644, path.read_bytes().decode("latin-1"))


def _text(path: Path) -> str:
    if not path.is_file():
        raise ValueError(f"it has no {path.name}")
    with open_text(path) as stream:
        return stream.read()
