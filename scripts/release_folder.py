"""What the writing of a release's fixtures and the tests that open them have in common."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
MODEL = "localrl-fixtures/tiny"
"""A hub name, so that no run holds a folder of the machine that made it."""
_PRIVATE = re.compile(
    rb"(?<![\w./-])/(home|root|tmp|work|opt|var|usr|mnt|Users|private)/|pypi|pythonhosted|anaconda|huggingface\.co"
)


@contextmanager
def on_the_hub(model: Path, cache: Path) -> Iterator[None]:
    """Puts the model in a Hugging Face cache of its own, with the network off."""
    repository, revision = cache / f"models--{MODEL.replace('/', '--')}", "0" * 40
    shutil.copytree(model, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    with (
        patch.multiple("huggingface_hub.constants", HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=True),
        patch.dict(os.environ, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE="1"),
    ):
        yield


def digests(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): _digest(path) for path in files if path != folder / "expected.json"}


def leaks(folder: Path) -> list[str]:
    """The files that name a folder of this machine, or a registry."""
    own = [os.fsencode(path) for path in (ROOT, Path(sys.prefix), folder.resolve()) if len(path.parts) > 2]
    contents = ((name, (folder / name).read_bytes()) for name in (*digests(folder), "expected.json"))
    return [name for name, data in contents if _PRIVATE.search(data) or any(path in data for path in own)]


def _digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()[:16]
