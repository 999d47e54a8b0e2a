"""What `track` says of a project folder. It only reads, and only what git does not ignore."""

import os
import subprocess
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from localrl.harness.words import keywords
from localrl.records import clipped

_MOST_LINES = 30
_MOST_FILES = 20_000
_LONGEST_FILE = 2000
_GIT_SECONDS = 10


def describe(folder: Path, query: str) -> str:
    """With no query, the top of the folder. Otherwise the files that it names, and the text of one that it is."""
    files, status = _files(folder), _git(folder, "status", "--short", "--branch", "--", ".")
    changes = [] if status is None else status.splitlines()
    if not query:
        top = sorted({name.partition("/")[0] + name.partition("/")[1] for name in files})
        git = "It is no git repository." if status is None else f"Git status:\n{_some(changes)}"
        return f"The project has {len(files)} files: {_some(top, ', ') or 'none'}\n{git}"
    if (name := query.strip().removeprefix("./")) in files:
        return "\n".join([f"{name}:", _start_of(folder, name), *(line for line in changes[1:] if name in line)])
    wanted = set(keywords(query))
    found = sorted(((len(wanted & set(keywords(name))), name) for name in files), key=lambda pair: -pair[0])
    named = [name for shared, name in found if shared and shared == found[0][0]]
    asks_git = bool(wanted & {"git", "status", "changes", "changed", "branch"})
    changes = [line for line in changes if asks_git or wanted & set(keywords(line[3:]))]
    parts = [f"Files: {_some(named, ', ')}"] * bool(named) + [f"Git status:\n{_some(changes)}"] * bool(changes)
    return "\n".join(parts)


def _files(folder: Path) -> list[str]:
    """Hidden files are left out, as they are where keys are kept."""
    listed = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    names = _walk(folder) if listed is None else iter(listed.split("\0"))
    shown = (name for name in names if name and not any(part.startswith(".") for part in name.split("/")))
    return sorted(set(islice(shown, _MOST_FILES)))


def _walk(folder: Path) -> Iterator[str]:
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name not in ("node_modules", "__pycache__")]
        for name in files:
            yield os.fsencode(Path(root, name).relative_to(folder)).decode(errors="replace")


def _start_of(folder: Path, name: str) -> str:
    path = folder / name
    if path.resolve() != folder.resolve() / name or not path.is_file():
        return "[a link, or no longer a file]"
    try:
        with path.open("rb") as stream:
            data = stream.read(_LONGEST_FILE + 1)
    except OSError as error:
        return f"[{error.strerror}]"
    more = "\n[it goes on]" * (len(data) > _LONGEST_FILE)
    return "[not text]" if b"\0" in data else data[:_LONGEST_FILE].decode(errors="replace").rstrip() + more


def _git(folder: Path, *arguments: str) -> str | None:
    """It takes no lock, and starts no monitor that the repository's configuration names."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-c", "color.status=false", *arguments]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, timeout=_GIT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else result.stdout.decode(errors="replace")


def _some(lines: list[str], between: str = "\n") -> str:
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return between.join([*(clipped(line, 200) for line in lines[:_MOST_LINES]), *more])
