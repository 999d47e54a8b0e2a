"""The part of a run's experience that the page shows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from localrl.errors import InputError
from localrl.harness.entries import BestScaffold, Entry
from localrl.harness.experience import Experience
from localrl.recipe.stages import POLICY_STAGES
from localrl.report.figures import title
from localrl.report.reading import RunSnapshot

_MOST_OF_A_KIND = 50


@dataclass(frozen=True)
class ExperienceView:
    """The most used entries of a run's experience, by kind."""

    source: str
    counts: dict[str, int]
    entries: dict[str, list[Entry]]
    scaffolds: dict[str, BestScaffold]


def store_of(run: RunSnapshot) -> ExperienceView | None:
    """The newest that can be read. A run that is going may delete a checkpoint at any moment."""
    for source, path in _newest_first(run):
        with suppress(InputError):
            experience = Experience.load(path)
            ranked = sorted(experience.entries, key=lambda entry: (-entry.uses, -entry.hits))
            counts = dict(Counter[str](entry.kind for entry in ranked).most_common())
            entries = {kind: [entry for entry in ranked if entry.kind == kind][:_MOST_OF_A_KIND] for kind in counts}
            scaffolds = dict(list(experience.scaffolds.items())[:_MOST_OF_A_KIND])
            return ExperienceView(source, counts, entries, scaffolds)
    return None


def _newest_first(run: RunSnapshot) -> Iterator[tuple[str, Path]]:
    checkpoints = run.folder.checkpoints("grpo")
    for step in () if run.stages.get("grpo") else reversed(checkpoints.steps()):
        yield f"at GRPO's step {step}", checkpoints.path(step) / "experience.json"
    for stage in reversed(POLICY_STAGES):
        yield f"as {title(stage)} left it", run.folder.experience(stage)
    if file := run.setting("harness.experience_file"):
        yield "that the run was given", run.folder.path / file
