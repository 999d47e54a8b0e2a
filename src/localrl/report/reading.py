"""What a run's folder holds at this moment. Any part may be missing, half written, or gone a moment later."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from localrl.errors import InputError
from localrl.evaluation import grid
from localrl.export import manifest as manifest
from localrl.files import check_format, read_json
from localrl.recipe import yaml_io
from localrl.recipe.environments import AnsweredSettings, kind_of
from localrl.recipe.stages import POLICY_STAGES, ModelName
from localrl.report.figures import Row, at, number
from localrl.runs import logs
from localrl.runs.folder import ROUNDS, ROUNDS_FORMAT, RunFolder

_COPYING_SECONDS = 60
"""A copy of a folder gives its files new times, in any order."""


@dataclass(frozen=True)
class RunSnapshot:
    """A run's recipe, summary and metrics, as its folder held them when it was read."""

    name: str
    folder: RunFolder
    recipe: Row
    """As it was saved. It is not validated, since the files that it names may be on another machine."""
    summary: Row
    metrics: dict[str, list[Row]]
    """By stage, in the order of steps."""
    improvement: Row
    """`improve.json`, where this is the best run of such a folder."""

    def setting(self, key: str) -> Any:
        return at(self.recipe, *key.split("."))

    def steps(self, stage: str) -> list[Row]:
        return self.metrics.get(stage, [])

    @property
    def scores(self) -> dict[str, Row]:
        """By model, in the order of training."""
        return {name: score for name in get_args(ModelName) if (score := at(self.summary, "eval", name))}

    @property
    def stages(self) -> dict[str, bool]:
        """Those of the recipe, and whether each has ended."""
        trained = self.folder.trained_stages()
        ended = {stage: stage in trained for stage in POLICY_STAGES} | {"verifier": "verifier" in self.summary}
        models = ["base", *(["start"] if self.setting("model.adapter") else []), *filter(self.setting, POLICY_STAGES)]
        ended["eval"] = set(models) & set(self.setting("eval.models") or models) <= self.scores.keys()
        if models[1:]:
            ended["export"] = "export" in self.summary
        return {stage: done for stage, done in ended.items() if self.setting(stage)}

    @property
    def has_own_grader(self) -> bool:
        """Whether episodes are graded by the user's function, or against the answers in the user's rows."""
        return issubclass(kind_of(self.setting("env")), AnsweredSettings)

    @property
    def expects_wins(self) -> bool:
        """The user's own tools and prompts may have nothing to win, unless the recipe rewards success."""
        rewards = self.setting("grpo.rewards") or ()
        return not self.has_own_grader or "success" in rewards

    @property
    def builds(self) -> list[Row]:
        """`localrl export` adds to `check.json`, and not to the summary.

        An earlier adapter's are `outdated`, and those that were kept but are not in the export folder are `missing`.
        """
        listed = _optional(self.folder.export / manifest.NAME, manifest.FORMAT).get("builds")
        builds = listed or at(self.summary, "export", "builds") or []
        retrained = bool(listed) and self._is_older_than_training(self.folder.export / manifest.NAME)
        return [
            build
            | {"outdated": retrained or build.get("adapter_digest") != builds[-1].get("adapter_digest")}
            | {"missing": bool(build.get("path")) and not self._is_exported(Path(build["path"]))}
            for build in builds
        ]

    @property
    def comparison(self) -> Row:
        """The newest, which may be that of a later `localrl eval`."""
        path = self.folder.comparison / "comparison.json"
        if not (saved := _optional(path, grid.FORMAT)).get("cells"):
            return self.summary.get("comparison") or {}
        return saved | {"outdated": self._is_older_than_training(path)}

    def _is_exported(self, path: Path) -> bool:
        return not path.is_absolute() and ".." not in path.parts and (self.folder.export / path).exists()

    def _is_older_than_training(self, path: Path) -> bool:
        return bool(self.metrics) and self.folder.metrics.stat().st_mtime - path.stat().st_mtime > _COPYING_SECONDS


def read_run(path: Path, name: str) -> RunSnapshot:
    """Of an `improve` folder, it reads the best run so far."""
    improvement = _optional(path / ROUNDS, ROUNDS_FORMAT)
    folder = RunFolder(path / (improvement.get("best") or "start") if improvement else path)
    if not folder.exists():
        what = "has no run yet" if improvement else "is not a run folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {what}. Name a folder that `localrl run` or `localrl improve` has written.")
    metrics: dict[str, list[Row]] = {}
    for _, line in lines(folder.metrics):
        if (row := record(line, folder.metrics)) and number(row, "step") is not None:
            metrics.setdefault(str(row.get("stage")), []).append(row)
    return RunSnapshot(name, folder, _recipe(folder.recipe), folder.summary().as_dict(), metrics, improvement)


def lines(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each with its offset. Only one is in memory at a time."""
    with suppress(FileNotFoundError), path.open("rb") as stream:
        stream.seek(start)
        for line in stream:
            yield start, line
            start += len(line)


def record(line: bytes, path: Path) -> Row | None:
    """None for a line that is half written."""
    try:
        return check_format(json.loads(line), logs.FORMAT, path)
    except ValueError:
        return None


def _optional(path: Path, version: int) -> Row:
    return read_json(path, version) if path.is_file() else {}


def _recipe(path: Path) -> Row:
    if not path.is_file():
        return {}
    raw = yaml_io.read(path)
    return raw if isinstance(raw, dict) else {}
