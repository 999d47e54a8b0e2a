"""Fetches ALFWorld's text games on first use."""

import tempfile
import zipfile
from pathlib import Path
from typing import IO

import httpx
from filelock import FileLock

from localrl import console
from localrl.errors import RunError
from localrl.files import publish, remove

GAMES_URL = "https://github.com/alfworld/alfworld/releases/download/0.4.0/json_2.1.2_tw-pddl.zip"
"""Of the archives that `alfworld-download` takes, the one that text games need."""


def fetch_games(root: Path) -> None:
    """`root` appears whole or not at all."""
    root.parent.mkdir(parents=True, exist_ok=True)
    scratch = root.with_name(".partial-games")
    with FileLock(root.with_name(".lock")), tempfile.TemporaryFile(dir=root.parent) as archive:
        if root.is_dir():  # Another run fetched them meanwhile.
            return
        console.say(f"Fetching ALFWorld's games into {root.parent}.")
        remove(scratch)
        try:
            _download(archive)
            with zipfile.ZipFile(archive) as games:
                games.extractall(scratch)
            if not (scratch / root.name).is_dir():
                raise zipfile.BadZipFile(f"it holds no {root.name}")
            publish(scratch / root.name, root)
        except (httpx.HTTPError, zipfile.BadZipFile) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise RunError(
                f"Cannot fetch {GAMES_URL}: {cause}. Unpack it elsewhere, and set env.data to that folder."
            ) from None
        finally:
            remove(scratch)


def _download(archive: IO[bytes]) -> None:
    with httpx.stream("GET", GAMES_URL, follow_redirects=True, timeout=60) as response:
        archive.writelines(response.raise_for_status().iter_bytes())
