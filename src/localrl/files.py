"""Reading users' text files, and writing files and folders that appear whole or not at all.

There is one rule for writing: localrl replaces only what it wrote and nobody has edited since. A path that a user
names goes through `destination`, as `created` and `claimed` see to. `staged` is for names within a claimed folder.
"""

import errno
import gzip
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from localrl.errors import InputError

_BAD_PLACE = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ENAMETOOLONG)
_MARK_KEYS = {"settings", "builds", "harnesses"}
"""Beside its format, the file that marks a folder as ours has one of these, once it has anything."""
_SEAL = "\n<!-- localrl rewrites this {noun} until it is edited: "


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens UTF-8, or UTF-16 with a byte-order mark. Either may be gzipped."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        stream = opener(path, "rt", encoding=encoding)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    with stream:
        try:
            if encoding not in ("utf-8", "utf-8-sig", "utf-16"):  # The others are guesses from zero bytes, or UTF-32.
                raise UnicodeError
            yield stream
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is damaged: {error}.") from None


def read_text(path: Path) -> str:
    with open_text(path) as stream:
        return stream.read()


def files_in(folder: Path) -> list[Path]:
    """At any depth and in order, less hidden files and Python's caches."""
    named = ((path, path.relative_to(folder).parts) for path in sorted(folder.rglob("*")))
    return [
        path for path, parts in named if path.is_file() and not any(p[0] == "." or p == "__pycache__" for p in parts)
    ]


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Reads a file of ours, whose `format` is at most `version`."""
    try:
        return check_format(json.loads(read_text(path)), version, path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def check_format(content: Any, version: int, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path} was not written by localrl: it has no 'format' number.")
    if content["format"] > version:
        raise InputError(f"{path} has format {content['format']}, from a newer localrl. Upgrade localrl to read it.")
    return content


def write_json(path: Path, version: int, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": version, **content}, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a scratch path for a file or folder, and renames it to `path` if the block succeeds."""
    partial = path.with_name(f".partial-{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


def publish(source: Path, path: Path) -> None:
    """Flushes a file or folder to disk, then renames it."""
    for item in (*source.rglob("*"), source):
        _sync(item)
    _retire(path)
    source.replace(path)
    _sync(path.parent)
    _delete_retired(path)


def destination(path: Path, objection: Callable[[Path], str | None]) -> Path:
    """Where `path` leads, past links and `..`. If something is there, `objection` says why it may not be replaced."""
    with _writable(path):
        for part in (*reversed(path.absolute().parents), path):
            place = Path(os.path.realpath(part))
            if Path(os.path.realpath(part.parent), part.name).is_symlink() and not place.exists():
                raise InputError(f"Cannot write {path}: {part} is a link that leads nowhere.")
            if part is not path and place.exists() and not place.is_dir():
                raise InputError(f"Cannot write {path}: {part} is not a folder. Name another file with --out.")
        if place.exists() and (problem := objection(place)):
            raise InputError(f"{path} {problem}")
    return place


def require_new(out: Path, source: str | None = None) -> Path:
    """For what is never replaced, such as the result of a command that reads the data in `source`."""
    place = destination(out, _is_data)
    if source and Path(source).is_dir() and place.is_relative_to(Path(source).resolve()):
        raise InputError(f"{out} is inside {source}, and would be read with it. Name another with --out.")
    return place


def _is_data(_: Path) -> str:
    return "already exists, and localrl never overwrites data. Name another place."


@contextmanager
def created(path: Path, objection: Callable[[Path], str | None] = _is_data) -> Iterator[Path]:
    """`staged`, for a path that a user named. One process writes it at a time, and the rule holds at the end too."""
    place = destination(path, objection)
    lock = place.with_name(f".partial-{place.name}.lock")
    with _locked(lock, path, f"Another command is writing {path}. Name another place."):
        try:
            with staged(place) as partial:
                yield partial
                destination(place, objection)
        finally:
            lock.unlink(missing_ok=True)


def require_claimable(folder: Path, mark: str, noun: str) -> Path:
    """The folder must be new, or hold only hidden files, or have a file `mark` that localrl wrote."""

    def objection(place: Path) -> str | None:
        if not place.is_dir():
            return f"is a file, so it cannot be the {noun} folder. Name a new folder with --out."
        lock = place / ".lock"
        is_ours = _is_mark(place / mark) or all(item.name.startswith(".") for item in place.iterdir())
        if not is_ours or lock.is_symlink() or (lock.exists() and lock.stat().st_size):
            return f"holds other files and is no {noun} folder. Name a new folder with --out."
        return None

    return destination(folder, objection)


@contextmanager
def claimed(folder: Path, mark: str, noun: str, waiting: Callable[[], object] | None = None) -> Iterator[None]:
    """Holds a folder of ours. If another process has it, that is an error, or else it calls `waiting` and waits."""
    require_claimable(folder, mark, noun)
    busy = f"Another {noun} is using {folder}. Wait for it, or name a new folder with --out."
    with _locked(folder / ".lock", folder, busy, waiting):
        yield


def set_aside(path: Path, folder: Path) -> Path:
    """Keeps something that is in the way, and is not as localrl wrote it, under a new name in `folder`."""
    names = (f"{path.stem}.edited{f'-{number}' * (number > 1)}{path.suffix}" for number in count(1))
    return path.rename(next(folder / name for name in names if not os.path.lexists(folder / name)))


def sealed(text: str, noun: str) -> str:
    """HTML or Markdown, with a closing comment by which an edit shows."""
    return f"{text}{_SEAL.format(noun=noun)}{fingerprint(text)} -->\n"


def is_sealed(whole: str, noun: str) -> bool:
    return whole == sealed(whole.rpartition(_SEAL.format(noun=noun))[0], noun)


def remove(path: Path) -> None:
    _retire(path)
    path.unlink(missing_ok=True)
    _delete_retired(path)


def digest(path: Path) -> str:
    if path.is_dir():
        return fingerprint([(file.relative_to(path).as_posix(), digest(file)) for file in files_in(path)])
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _is_mark(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError:
        return False
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        return False
    return len(content) == 1 or bool(_MARK_KEYS & content.keys())


@contextmanager
def _locked(file: Path, path: Path, busy: str, waiting: Callable[[], object] | None = None) -> Iterator[None]:
    """The system frees the lock if the process dies."""
    lock = FileLock(file)
    with _writable(path):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            if waiting is None:
                raise InputError(busy) from None
            waiting()
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _writable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _BAD_PLACE:
            raise
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another place.") from None


def _retire(path: Path) -> None:
    """Renames a folder that is to be deleted, so that a kill cannot leave half of it under a name that means "done"."""
    if path.is_dir():
        _delete_retired(path)
        path.rename(_retired(path))


def _delete_retired(path: Path) -> None:
    """Also what an earlier process renamed, and was killed before it had deleted."""
    if (retired := _retired(path)).is_symlink():
        retired.unlink()
    elif retired.exists():
        shutil.rmtree(retired)


def _retired(path: Path) -> Path:
    return path.with_name(f".removed-{path.name}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network and FUSE file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def free_bytes(path: Path) -> int:
    """On the disk where `path` is, or would be."""
    return shutil.disk_usage(next(place for place in (path, *path.absolute().parents) if place.exists())).free
