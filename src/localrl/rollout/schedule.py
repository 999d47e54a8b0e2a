"""The order of training tasks."""

from collections.abc import Sequence
from random import Random

from localrl.records import Task, derive_seed


def scheduled(tasks: Sequence[Task], start: int, count: int, seed: int) -> list[Task]:
    """A slice of an endless series of shuffles, so that any step can be found again without the ones before it."""
    first, last = start // len(tasks), (start + count - 1) // len(tasks)
    series = [task for n in range(first, last + 1) for task in Random(derive_seed(seed, n)).sample(tasks, len(tasks))]
    return series[start % len(tasks) :][:count]
