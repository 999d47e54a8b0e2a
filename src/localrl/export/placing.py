"""Moves a build or the harness into an export folder, and keeps whatever a person has put or changed there."""

import os
import shutil
from pathlib import Path

from localrl import console
from localrl.export.manifest import Manifest, files_of
from localrl.files import digest, publish, set_aside


def place(new: Path, path: Path, manifest: Manifest, keeps_edits: bool = False) -> None:
    """Added files stay where they are, and edited ones go to the top of the export folder.

    With `keeps_edits`, an edited file stays too, unless there is something new to write in its place.
    """
    made = {manifest.name_of(path / file.relative_to(new)): digest(file) for file in files_of(new)}
    written = manifest.written(path)

    def carry_over(old: Path, twin: Path) -> None:
        name = manifest.name_of(old)
        if old.is_dir() and not old.is_symlink() and not twin.is_file():
            twin.mkdir(exist_ok=True)
            for item in sorted(old.iterdir()):
                carry_over(item, twin / item.name)
        elif not twin.exists() and name not in written:
            _link(old, twin)
        elif old.is_file() and not old.is_symlink() and digest(old) in (written.get(name), made.get(name)):
            return
        elif keeps_edits and old.is_file() and name in made and made[name] == written.get(name):
            twin.unlink()
            _link(old, twin)
        else:
            console.warn(f"{old} may have been edited. That one is now {set_aside(old, manifest.folder)}.")

    if os.path.lexists(path):
        carry_over(path, new)
    path.parent.mkdir(exist_ok=True)
    publish(new, path)
    manifest.record_files(path, made)


def _link(old: Path, twin: Path) -> None:
    """Not a move, as the new folder is thrown away if the export is killed."""
    try:
        os.link(old, twin, follow_symlinks=False)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(old, twin, follow_symlinks=False)
