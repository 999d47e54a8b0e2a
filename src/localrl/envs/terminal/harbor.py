"""Reads task folders in Harbor's layout."""

import os
import tomllib
from functools import partial
from pathlib import Path
from typing import Any

from localrl.envs.terminal.dockerfile import Image, read_dockerfile
from localrl.envs.terminal.jobs import Contents, Entry, Files, TerminalTask, as_bytes, text_file
from localrl.errors import InputError
from localrl.files import open_text
from localrl.records import Action, Task

_MARKS = ("instruction.md", "task.toml")
_MOST_NAMED = 5
_OWN_IMAGE = "it needs an image of its own, and localrl runs tasks with this machine's programs"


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


def read_folders(top: Path, key: str, disk: int) -> dict[Task, TerminalTask]:
    jobs, problems = {}, []
    for folder in task_folders(top):
        try:
            settings = _settings(folder)
            name = folder.relative_to(top).as_posix() if folder != top else top.name
            kind = str(_table(settings, "metadata").get("category", "task"))
            jobs[Task(f"{top.name}/{name}", kind)] = _job(folder, settings, disk)
        except (ValueError, InputError) as error:
            problems.append(f"\n  {folder}: {str(error).rstrip('.')}.")
    if problems:
        raise InputError(f"{key}: {len(problems)} tasks cannot be run.{''.join(problems[:_MOST_NAMED])}")
    return jobs


def _job(folder: Path, settings: dict[str, Any], disk: int) -> TerminalTask:
    environment = folder / "environment"
    if _table(settings, "environment").get("docker_image"):
        raise ValueError(f"task.toml names a docker_image, so {_OWN_IMAGE}")
    if composed := sorted(environment.glob("*compose.y*ml")):
        raise ValueError(f"it has {composed[0].name}, so {_OWN_IMAGE}")
    if not (folder / "tests/test.sh").is_file():
        raise ValueError("it has no tests/test.sh")
    if not (instruction := _text(folder / "instruction.md").strip()):
        raise ValueError("its instruction.md is empty")
    try:
        image = read_dockerfile(environment)
    except ValueError as error:
        raise ValueError(f"its Dockerfile {error}, so {_OWN_IMAGE}") from None
    seconds = _table(settings, "verifier").get("timeout_sec")
    if seconds is not None and not (type(seconds) in (int, float) and 0 < seconds < 10**6):
        raise ValueError(f"verifier.timeout_sec in task.toml must be a number of seconds, not {seconds!r}")
    if (size := sum(path.lstat().st_size for path in folder.rglob("*"))) > disk:
        raise ValueError(f"it holds {size / 2**20:.0f} MB, which is over env.disk_mb")
    return TerminalTask(instruction, partial(_contents, folder, image), image.workdir, image.variables, seconds)


def _contents(folder: Path, image: Image) -> Contents:
    files = {name: entry for source, place in image.copies for name, entry in _entries(source, place).items()}
    solution, moves = _entries(folder / "solution", ""), []
    if "solve.sh" not in solution:
        solution = {}
    elif "/solution/" not in (script := as_bytes(solution["solve.sh"].content).decode(errors="replace")):
        moves = [Action("shell", {"command": script.strip()})] if len(solution) == 1 else []
    return Contents(files, _entries(folder / "tests", ""), solution, moves)


def _entries(source: Path, place: str) -> Files:
    """A file at `place`, or a folder's contents under it."""
    if not source.is_dir():
        return {place: _entry(source)} if source.exists() else {}
    paths = (path for path in sorted(source.rglob("*")) if "__pycache__" not in path.parts)
    return {Path(place, path.relative_to(source)).as_posix(): _entry(path) for path in paths}


def _entry(path: Path) -> Entry:
    if path.is_symlink():
        return Entry("link", 0, str(path.readlink()))
    if not path.is_file():
        return Entry("folder", 0, "")
    if path.name in ("test.sh", "solve.sh"):  # Bash reads neither a byte-order mark nor CRLF.
        return text_file(_text(path), 0o755)
    return Entry("file", 0o755 if path.stat().st_mode & 0o100 else 0o644, path.read_bytes().decode("latin-1"))


def _settings(folder: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(folder / "task.toml"))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"task.toml is not valid TOML: {error}") from None


def _table(settings: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(table := settings.get(name, {}), dict):
        raise ValueError(f"'{name}' in task.toml must be a table")
    return table


def _text(path: Path) -> str:
    if not path.is_file():
        raise ValueError(f"it has no {path.name}")
    with open_text(path) as stream:
        return stream.read()
