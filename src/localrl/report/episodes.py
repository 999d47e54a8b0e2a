"""An index of a run's episodes. Files are streamed, and only the episodes that are shown are kept whole."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from localrl.files import fingerprint
from localrl.records import Episode
from localrl.report.reading import RunSnapshot, lines, record
from localrl.report.waste import Waste

_EPISODE = TypeAdapter(Episode)
_TASK_ID = re.compile(rb'"task":\s*\{\s*"id":\s*"((?:[^"\\]|\\.)*)"')


@dataclass(frozen=True)
class EpisodeLocation:
    """The file and byte offset of a stored episode."""

    path: Path
    offset: int

    def load(self) -> Episode | None:
        return next((_parse(line, self.path) for _, line in lines(self.path, self.offset)), None)


@dataclass(frozen=True)
class TaskResult:
    """One model's episode of one held-out task. Where its file is gone, the summary still says who won."""

    won: bool | None
    """None if it could not be played."""
    task: str = ""
    """A digest, which is the same for the same task in another run."""
    kind: str = ""
    calls: int | None = None
    place: EpisodeLocation | None = None
    waste: Waste | None = None
    tool_calls: int | None = None


Results = dict[str, dict[str, list[TaskResult]]]
"""By split and model. A split's lists have the same tasks in the same order."""


@dataclass(frozen=True)
class EpisodeIndex:
    """Where a run's training episodes are. GRPO's `rollouts` are by step and task."""

    total: int
    rollouts: dict[int, dict[bytes, list[EpisodeLocation]]]
    demonstrations: list[EpisodeLocation]


def held_out(run: RunSnapshot) -> Results:
    """Only of the models that the summary has. Another's file is left from before more training."""
    results: Results = {}
    for model, score in run.scores.items():
        outcomes = {split: own.get("outcomes", "") for split, own in score.get("splits", {}).items()}
        played = list(_results(run.folder.episodes / f"eval-{model}.jsonl"))
        if len(played) != sum(map(len, outcomes.values())):
            played = [TaskResult(None if mark == "-" else mark == "1") for mark in "".join(outcomes.values())]
        rest = iter(played)
        for split, marks in outcomes.items():
            results.setdefault(split, {})[model] = list(islice(rest, len(marks)))
    return results


def index(run: RunSnapshot) -> EpisodeIndex:
    """It parses nothing, as a night's episodes take gigabytes."""
    total, demonstrations = 0, []
    rollouts: dict[int, dict[bytes, list[EpisodeLocation]]] = {}
    for path in sorted(run.folder.episodes.glob("[!.]*.jsonl")):
        stage, _, step = path.stem.rpartition("-")
        for offset, line in lines(path):
            if not line.endswith(b"\n") or not (task := _TASK_ID.search(line)):
                continue
            total += 1
            if stage == "grpo" and step.isdecimal():
                rollouts.setdefault(int(step), {}).setdefault(task[1], []).append(EpisodeLocation(path, offset))
            elif stage == "demonstrations":
                demonstrations.append(EpisodeLocation(path, offset))
    return EpisodeIndex(total, rollouts, demonstrations)


def _results(path: Path) -> Iterator[TaskResult]:
    for offset, line in lines(path):
        if episode := _parse(line, path):
            task, won = fingerprint(episode.task.id, episode.opening), None if episode.failed else episode.won
            place, waste = EpisodeLocation(path, offset), Waste.of(episode)
            yield TaskResult(won, task, episode.task.kind, episode.harness_calls, place, waste, episode.tool_calls)


def _parse(line: bytes, path: Path) -> Episode | None:
    """Without its tokens, which are most of it."""
    if not (raw := record(line, path)):
        return None
    try:
        return _EPISODE.validate_python(raw | {"turns": [turn | {"tokens": None} for turn in raw.get("turns", ())]})
    except (ValidationError, TypeError):
        return None
