"""Finds the step from which a series has fallen, by more than the luck of its tasks explains."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import sqrt

_DEVIATIONS = 3.6
"""High, because every step is tried as the start of the fall."""
_FEWEST_AFTER, _USUAL_BEFORE = 2, 10
_LEAST_FALL, _LEAST_SHARE = 0.1, 0.3


@dataclass(frozen=True)
class Fall:
    before: slice
    after: slice


def find_fall(rates: Sequence[float], tasks: int) -> Fall | None:
    """`rates` lie between 0 and 1, each from `tasks` tasks. A task's rollouts count as one, since they are alike.

    The fall must last to the end. One that the run has recovered from needs no advice.
    """
    sums, count = [0.0, *accumulate(rates)], len(rates)
    found: list[tuple[float, int, int]] = []
    for split in range(1, count - _FEWEST_AFTER + 1):
        for length in (_USUAL_BEFORE, max(count - split, _USUAL_BEFORE)):
            start = max(split - length, 0)
            before, after = (sums[split] - sums[start]) / (split - start), (sums[-1] - sums[split]) / (count - split)
            latest = (sums[-1] - sums[-1 - _FEWEST_AFTER]) / _FEWEST_AFTER
            if before - after >= max(_LEAST_FALL, _LEAST_SHARE * before) and latest < (before + after) / 2:
                pooled = (sums[-1] - sums[start]) / (count - start)
                error = sqrt(pooled * (1 - pooled) * (1 / (split - start) + 1 / (count - split)) / tasks)
                found.append(((before - after) / error, start, split))
    deviations, start, split = max(found, default=(0, 0, 0))
    return Fall(slice(start, split), slice(split, count)) if deviations >= _DEVIATIONS else None
