"""A stage's checkpoints: folders named by step, each with the digests of its files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from localrl import console
from localrl.files import check_format, digest, files_in, publish, remove, staged, write_json

FORMAT = 1
DIGESTS = "digests.json"
GRPO_STATE = "state.json"
KEPT = 2
"""The newest, and one to fall back to."""


class Checkpoints:
    """The checkpoints of one stage, in a folder for each step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, damaged or not, in order."""
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def resume(self) -> tuple[int, Path | None]:
        """The newest undamaged checkpoint. Later ones are deleted, as their steps are about to be done again."""
        steps, done = self.steps(), 0
        damaged = []
        for step in reversed(steps):
            if (problem := self.damage(step)) is None:
                done = step
                break
            damaged.append((self.path(step), problem))
        for path, problem in damaged:
            instead = f"Going back to step {done}." if done else "No checkpoint is whole, so the stage starts again."
            console.warn(f"{path} is damaged: {problem}. {instead}")
            remove(path)
        return done, self.path(done) if done else None

    def damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything. A drive that fails to read may recover, so that raises."""
        folder, name = self.path(step), DIGESTS
        try:
            content = json.loads((folder / name).read_bytes())
            check_format({"format": int(content["format"])}, FORMAT, folder / name)
            for name, expected in dict(content["files"]).items():
                if digest(folder / name) != expected:
                    return f"{name} is not as it was written"
        except FileNotFoundError:
            return f"{name} is missing"
        except (IsADirectoryError, NotADirectoryError, ValueError, KeyError, TypeError):
            return f"{name} cannot be read"
        return None

    @contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """Yields a folder to write."""
        with staged(self.path(step)) as partial:
            yield partial
            _seal(partial)

    def take(self, written: Path, step: int) -> None:
        """Moves in a folder that a library has written."""
        _seal(written)
        publish(written, self.path(step))

    def fallback(self) -> int:
        """The step that a damaged newest checkpoint would go back to."""
        return min(self.steps()[-KEPT:], default=0)

    def prune(self, best: int | None = None) -> None:
        for step in self.steps()[:-KEPT]:
            if step != best:
                remove(self.path(step))

    def keep_only(self, *kept: int) -> None:
        for step in set(self.steps()) - set(kept):
            remove(self.path(step))
        for half_removed in self.folder.glob(".removed-step-*"):
            remove(self.folder / half_removed.name.removeprefix(".removed-"))

    def clear(self) -> None:
        remove(self.folder)


def _seal(folder: Path) -> None:
    files = {file.relative_to(folder).as_posix(): digest(file) for file in files_in(folder) if file.name != DIGESTS}
    write_json(folder / DIGESTS, FORMAT, {"files": files})
