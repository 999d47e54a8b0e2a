"""Reading users' text files, and writing files and folders that appear whole or not at all."""

import codecs
import gzip
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from localrl.errors import InputError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens UTF-8, or UTF-16 with a byte-order mark. Either may be gzipped."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            start = raw.read(2)
        utf16 = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        stream = opener(path, "rt", encoding="utf-16" if utf16 else "utf-8-sig")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    with stream:
        try:
            if 0 in start:  # UTF-16 with no mark would otherwise pass for UTF-8.
                raise UnicodeError
            yield stream
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is damaged: {error}.") from None


def files_in(folder: Path) -> list[Path]:
    """At any depth and in order, less hidden files and Python's caches."""
    named = ((path, path.relative_to(folder).parts) for path in sorted(folder.rglob("*")))
    return [
        path for path, parts in named if path.is_file() and not any(p[0] == "." or p == "__pycache__" for p in parts)
    ]


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Reads a file of ours, whose `format` is at most `version`."""
    with open_text(path) as stream:
        try:
            content = json.load(stream)
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from None
    return check_format(content, version, path)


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
    _set_aside(path)
    source.replace(path)
    _sync(path.parent)
    _clear_aside(path)


def require_new(out: Path, source: str) -> None:
    """For the result of a command that reads the data in `source`."""
    if out.exists():
        raise InputError(f"{out} already exists, and localrl never overwrites data. Name another with --out.")
    if Path(source).is_dir() and out.resolve().is_relative_to(Path(source).resolve()):
        raise InputError(f"{out} is inside {source}, and would be read with it. Name another with --out.")


def remove(path: Path) -> None:
    _set_aside(path)
    path.unlink(missing_ok=True)
    _clear_aside(path)


@contextmanager
def claimed(folder: Path, mark: str, noun: str) -> Iterator[None]:
    """Holds a folder that is new or has the file `mark`. The system frees the lock if the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot use {folder} as the {noun} folder: {error.strerror}.") from None
    if not (folder / mark).is_file() and any(not item.name.startswith(".") for item in folder.iterdir()):
        raise InputError(f"{folder} holds other files and is no {noun} folder. Name a new folder with --out.")
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another {noun} is using {folder}. Wait for it, or name a new folder with --out.") from None
    try:
        yield
    finally:
        lock.release()


def digest(path: Path) -> str:
    if path.is_dir():
        return fingerprint([(file.relative_to(path).as_posix(), digest(file)) for file in files_in(path)])
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _set_aside(path: Path) -> None:
    """Renames a folder that is to be deleted, so that a kill cannot leave half of it under a name that means "done"."""
    if path.is_dir():
        _clear_aside(path)
        path.rename(_aside(path))


def _clear_aside(path: Path) -> None:
    """Also what an earlier process set aside, and was killed before it had deleted."""
    if (doomed := _aside(path)).is_symlink():
        doomed.unlink()
    elif doomed.exists():
        shutil.rmtree(doomed)


def _aside(path: Path) -> Path:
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
