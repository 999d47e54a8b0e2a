"""The user's rows as tasks, and their division into splits."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from localrl import console
from localrl.envs.protocol import tasks_of
from localrl.errors import InputError
from localrl.recipe.environments import CustomSettings, OwnTasksSettings
from localrl.records import Task, derive_seed
from localrl.rows.row import Row
from localrl.rows.sources import files_of, rows_of

T = TypeVar("T")
_MOST_NAMED = 5


def read_tasks(source: str, key: str, make: Callable[[Row], Task]) -> list[Task]:
    return each_row(read_rows(source, key), key, make)


def read_rows(source: str, key: str) -> list[Row]:
    """`key` is the setting that names the source."""
    rows: list[Row] = []
    for file in files_of(source):
        some = list(rows_of(file))
        rows += _with_numbers(some) if any(row.delimiter for row in some) else some
    if not rows:
        raise InputError(f"{key}: {source} holds no rows.")
    for note, count in Counter(note for row in rows for note in row.notes).items():
        console.say(f"In {key}, {note}: {count}.")
    return rows


def each_row(rows: Sequence[Row], key: str, make: Callable[[Row], T]) -> list[T]:
    """`make` raises ValueError for a row that it cannot use. Any such row stops the run."""
    made, problems = [], []
    for row in rows:
        try:
            if row.problem or not isinstance(row.value, dict):
                raise ValueError(row.problem or "it is not an object with columns")
            made.append(make(row))
        except ValueError as error:
            problems.append(f"\n  {row.place}: {error}.")
    if problems:
        raise InputError(f"{key}: {len(problems)} rows cannot be used.{''.join(problems[:_MOST_NAMED])}")
    return made


class Splits:
    """The user's tasks, divided into `train`, `validation`, `seen` and `unseen`.

    A task's `id` decides its split, so adding or reordering rows moves few tasks, and copies stay together.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        unseen: Sequence[Task],
        settings: OwnTasksSettings | CustomSettings,
        held_out: set[str] | None = None,
    ) -> None:
        """`held_out` gives the ids of the `seen` tasks, in place of the share in the settings."""
        ids = sorted({task.id for task in tasks}, key=derive_seed)
        if held_out is None:
            held_out = set(ids[: max(round(len(ids) * settings.held_out), settings.held_out > 0 and len(ids) > 1)])
        if leaked := sorted({task.id for task in unseen} & (set(ids) - held_out)):
            raise InputError(f"env.unseen_tasks: {len(leaked)} of its tasks are also trained on, such as {leaked[0]}.")
        shuffled = sorted(tasks, key=lambda task: derive_seed(task.id))
        self._set_aside = settings.validation_tasks
        self._pools = {
            "train": [task for task in shuffled if task.id not in held_out],
            "seen": [task for task in shuffled if task.id in held_out],
            "unseen": sorted(unseen, key=lambda task: derive_seed(task.id)),
        }

    def __getitem__(self, split: str) -> list[Task]:
        return tasks_of(split, self._pools.__getitem__, self._set_aside)


def _with_numbers(rows: list[Row]) -> list[Row]:
    """A CSV column holds numbers if each cell is one as Python would write it. So `007` stays text."""
    values = [row.value for row in rows if row.value]
    numeric = {name for name in (values[0] if values else ()) if all(_is_number(value[name]) for value in values)}
    return [
        replace(row, value=row.value | {name: json.loads(row.value[name]) for name in numeric}) if row.value else row
        for row in rows
    ]


def _is_number(cell: str) -> bool:
    try:
        return cell[-1:].isdigit() and type(number := json.loads(cell)) in (int, float) and str(number) == cell
    except (ValueError, RecursionError):
        return False
