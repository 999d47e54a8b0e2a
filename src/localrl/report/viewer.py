"""Picks the episodes that the page shows, and puts those of one task side by side."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TypeVar

from localrl.records import Episode, Message, Turn
from localrl.report.episodes import EpisodeIndex, EpisodeLocation, Results, TaskResult
from localrl.report.figures import at, number, title

FILTERS = {
    "wasted": "Wasted calls",
    "lost": "Newly lost",
    "gained": "Newly won",
    "cheaper": "Fewer calls",
    "dearer": "More calls",
    "losses": "Not won",
    "wins": "Won alike",
}
"""About the last model, against the one before it. A task passes each that applies."""
_MOST_TASKS, _MOST_STEPS, _MOST_REPEATS, _MOST_DEMONSTRATIONS = 150, 12, 8, 3
_FIRST_TURNS, _LAST_TURNS = 55, 25
_CHARS_AN_EPISODE, _FEWEST_CHARS, _MOST_CHARS = 24_000, 200, 2_000
_T = TypeVar("_T")
_TaskGroups = dict[tuple[str, tuple[str, ...]], list[dict[str, TaskResult]]]
"""Held-out tasks by their split and the filters that they pass. A task is each model's result."""


@dataclass(frozen=True)
class Column:
    """One episode, as a column of a task view."""

    label: str
    place: EpisodeLocation
    episode: Episode

    @property
    def turns(self) -> list[tuple[int, Turn]]:
        """Numbered from 1. A long episode loses its middle."""
        numbered = list(enumerate(self.episode.turns, 1))
        return numbered[:_FIRST_TURNS] + numbered[_FIRST_TURNS:][-_LAST_TURNS:]

    @property
    def chars(self) -> int:
        """The most that is shown of one reply or answer."""
        return max(_FEWEST_CHARS, min(_CHARS_AN_EPISODE // (2 * len(self.episode.turns) + 1), _MOST_CHARS))


@dataclass(frozen=True)
class TaskView:
    """Episodes of one task, side by side."""

    tag: str
    columns: list[Column]
    filters: tuple[str, ...] = ()
    """The keys of `FILTERS` that it passes."""
    wasted: int = 0
    """The last model's wasted calls, in a held-out task."""


@dataclass(frozen=True)
class Selection:
    """A titled list of task views, which are read only as the page asks for them."""

    title: str
    picked: str
    share: float
    """Of the bytes that the page has for episodes."""
    task_views: Iterator[TaskView]
    totals: Counter[str] = field(default_factory=Counter)
    """The tasks that pass each filter, and `all` of them, whether or not they are shown."""


def selections(results: Results, index: EpisodeIndex) -> list[Selection]:
    task_groups = _task_groups(results)
    return [
        Selection(
            "Held-out tasks, before and after training",
            "Taken in turn from each split and each kind of change between the last two models, so rare ones show.",
            0.65,
            _held_out(task_groups, list(results)),
            Counter(name for (_, filters), tasks in task_groups.items() for _ in tasks for name in ("all", *filters)),
        ),
        Selection(
            "Training tasks, early and late",
            "The tasks that GRPO played furthest apart, with the first rollout of each time.",
            0.1,
            _repeats(index),
        ),
        Selection(
            "Groups in GRPO",
            "At evenly spaced steps, the worst and the best rollout of one group: one with a flagged, vetoed or failed "
            "episode, or else the one whose rewards differ most.",
            0.2,
            _groups(index),
        ),
        Selection("Demonstrations", "The teacher's first.", 0.05, _demonstrations(index)),
    ]


def reply(message: Message) -> str:
    calls = (
        f"{at(call, 'function', 'name')}({json.dumps(at(call, 'function', 'arguments'), ensure_ascii=False)})"
        for call in message.get("tool_calls") or ()
    )
    return "\n".join(filter(None, [str(message.get("content") or ""), *calls]))


def _task_groups(results: Results) -> _TaskGroups:
    task_groups: _TaskGroups = {}
    for split, models in results.items():
        for played in zip(*models.values(), strict=False):
            filters = _filters(played[-2:][0], played[-1])
            task_groups.setdefault((split, filters), []).append(dict(zip(models, played, strict=True)))
    return task_groups


def _filters(before: TaskResult, after: TaskResult) -> tuple[str, ...]:
    paired = None not in (before.won, after.won)
    more_calls = after.calls - before.calls if paired and after.calls is not None and before.calls is not None else None
    applies = {
        "wasted": after.waste and after.waste.wasted,
        "lost": paired and before.won and not after.won,
        "gained": paired and after.won and not before.won,
        "cheaper": more_calls is not None and more_calls < 0,
        "dearer": more_calls is not None and more_calls > 0,
        "losses": not after.won,
        "wins": before.won and after.won and more_calls == 0,
    }
    return tuple(name for name in FILTERS if applies[name])


def _held_out(task_groups: _TaskGroups, splits: list[str]) -> Iterator[TaskView]:
    order = sorted(task_groups, key=lambda key: (splits.index(key[0]), -len(task_groups[key])))
    in_turn = zip_longest(*([(key, task) for task in task_groups[key][:_MOST_TASKS]] for key in order))
    for (split, filters), task in [one for row in in_turn for one in row if one][:_MOST_TASKS]:
        waste = [*task.values()][-1].waste
        for task_view in _task_view(split, ((title(model), one.place) for model, one in task.items())):
            yield replace(task_view, filters=filters, wasted=waste.wasted if waste else 0)


def _repeats(index: EpisodeIndex) -> Iterator[TaskView]:
    steps: dict[bytes, list[int]] = {}
    for step, groups in sorted(index.rollouts.items()):
        for task in groups:
            steps.setdefault(task, []).append(step)
    for task in sorted(steps, key=lambda task: steps[task][0] - steps[task][-1])[:_MOST_REPEATS]:
        if steps[task][1:]:
            ends = steps[task][0], steps[task][-1]
            yield from _task_view("train", ((f"Step {step}", index.rollouts[step][task][0]) for step in ends))


def _groups(index: EpisodeIndex) -> Iterator[TaskView]:
    for step in _spaced(sorted(index.rollouts), _MOST_STEPS):
        if groups := [ranked for places in index.rollouts[step].values() if (ranked := _ranked(places))]:
            group = max(groups, key=lambda ranked: (not ranked[0][0], ranked[-1][1] - ranked[0][1]))
            labels = ("Worst", "Best") if group[0][:2] != group[-1][:2] else ("Flat group: first", "Last")
            yield from _task_view(f"step {step}", zip(labels, (group[0][2], group[-1][2]), strict=True))


def _ranked(places: list[EpisodeLocation]) -> list[tuple[bool, float, EpisodeLocation]]:
    """Whether each was scored as usual, and its reward. The worst is first."""
    loaded = ((place.load(), place) for place in places)
    rollouts = [
        (e.is_counted and e.ending != "vetoed", round(number(e.reward) or 0, 9), place) for e, place in loaded if e
    ]
    return sorted(rollouts, key=lambda rollout: rollout[:2])


def _demonstrations(index: EpisodeIndex) -> Iterator[TaskView]:
    for place in index.demonstrations[:_MOST_DEMONSTRATIONS]:
        yield from _task_view("train", [("Teacher", place)])


def _task_view(tag: str, places: Iterable[tuple[str, EpisodeLocation | None]]) -> Iterator[TaskView]:
    """Nothing, if the episodes are gone."""
    if columns := [Column(label, place, episode) for label, place in places if place and (episode := place.load())]:
        yield TaskView(tag, columns)


def _spaced(items: Sequence[_T], most: int) -> list[_T]:
    return list(items) if len(items) <= most else [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]
