"""A stage's checkpoints: folders named by step, of which the newest whole one is kept, and the best."""

from pathlib import Path

from localrl.files import remove


def checkpoint_path(root: Path, step: int) -> Path:
    return root / f"step-{step:06d}"


def latest_checkpoint(root: Path) -> tuple[int, Path | None]:
    path = max(root.glob("step-*"), default=None)
    return (int(path.name.removeprefix("step-")) if path else 0), path


def drop_older_checkpoints(root: Path, best: int | None = None) -> None:
    for path in sorted(root.glob("step-*"))[:-1]:
        if best is None or path != checkpoint_path(root, best):
            remove(path)
