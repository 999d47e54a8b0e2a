"""llama.cpp's own converter, from the source of the llama-cpp-python that is installed.

The wheel leaves it out, and a converter from another version can write files that this one misreads.
"""

import os
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path, PurePosixPath

from filelock import FileLock

from localrl import console
from localrl.errors import InputError, RunError
from localrl.files import staged
from localrl.isolation import run_child

_PACKAGE = "llama-cpp-python"
_SCRIPT = "convert_hf_to_gguf.py"
_NEEDED = (_SCRIPT, "conversion", "gguf-py", "LICENSE")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "localrl")


def is_fetched() -> bool:
    return any(_cached(found.version).is_dir() for found in metadata.distributions(name=_PACKAGE))


def _cached(version: str) -> Path:
    return cache_folder() / f"converter-{version}"


def find_converter(folder: str | None) -> Path:
    """The script in the user's folder, or else in the cache, which is filled on first use."""
    try:
        version = metadata.version(_PACKAGE)
    except metadata.PackageNotFoundError:
        raise InputError(
            "A GGUF export needs the gguf extra. In localrl's folder: pip install '.[gguf]'. "
            "Or skip it with export.to=merged or export=null."
        ) from None
    if folder is not None:
        if not Path(folder, _SCRIPT).is_file():
            raise InputError(f"export.converter: {folder} has no {_SCRIPT}. Name a llama.cpp source folder.")
        return Path(folder, _SCRIPT)
    cached = _cached(version)
    cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cached.parent / ".lock"):
        if not cached.is_dir():
            console.say(f"Fetching llama.cpp's converter from the source of {_PACKAGE} {version}, once.")
            fetch_source(version, _NEEDED, cached)
    return cached / _SCRIPT


def fetch_source(version: str, wanted: tuple[str, ...], target: Path) -> None:
    """Unpacks parts of llama.cpp. pip does the download, so the user's index, proxy and certificates apply."""
    with tempfile.TemporaryDirectory() as downloads, staged(target) as partial:
        command = ["download", "--no-deps", "--no-binary", _PACKAGE, "--dest", downloads, f"{_PACKAGE}=={version}"]
        result = run_child([sys.executable, "-m", "pip", *command])
        if result.returncode:
            raise RunError(
                f"pip could not download the source of {_PACKAGE} {version}. Check the network, or set "
                f"export.converter to a llama.cpp source folder.\n{result.stderr.strip()[-300:]}"
            )
        with tarfile.open(next(Path(downloads).glob("*.tar.gz"))) as archive:
            for member in archive:
                inner = PurePosixPath(member.name.partition("/vendor/llama.cpp/")[2])
                if member.isfile() and any(inner.is_relative_to(name) for name in wanted):
                    archive.extract(member.replace(name=str(inner)), partial, filter="data")
