"""Pass@k, and 95% confidence intervals. Tasks are what is sampled: runs of one task are not independent."""

from collections.abc import Sequence
from math import comb, inf, sqrt
from statistics import fmean, pvariance, stdev
from typing import Any

import scipy  # It loads `stats` on first use, which takes a second.

_Z = 1.959963984540054
"""The standard normal distribution's 97.5% point."""


def success_interval(wins: float, episodes: float) -> tuple[float, float]:
    """Wilson's, which stays honest at 0% and 100%."""
    centre, half = wins + _Z**2 / 2, _Z * sqrt(max(wins * (episodes - wins), 0) / episodes + _Z**2 / 4)
    low, high = ((centre + sign * half) / (episodes + _Z**2) for sign in (-1, 1))
    return low if wins > 0 else 0.0, high if wins < episodes else 1.0


def pass_at(k: int, wins: int, runs: int) -> float:
    """The chance that k of a task's runs, drawn without replacement, hold a win."""
    return 1 - comb(runs - wins, k) / comb(runs, k)


def rate_interval(rates: Sequence[float], tries: float = 1) -> tuple[float, float]:
    """For the mean of tasks' rates, each from `tries` independent tries.

    It is Wilson's at the effective size: the number of coin flips whose mean would vary as much. That lies between the
    number of tasks and the number of tries. Where every task is always won, or always lost, it is the former.
    """
    mean, spread, tasks = fmean(rates), pvariance(rates), len(rates)
    most = mean * (1 - mean)
    size = tasks * (1 if not most else min(most / spread, tries) if spread else tries)
    return success_interval(mean * size, size)


def paired_difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float, float]:
    """The mean of first minus second over the same tasks, and the ends of Student's interval for it.

    Tasks that all differ alike do not show that others would. So it reaches at least as far as the share of tasks
    that a sample of this size could have missed, if each of those differed by one more.
    """
    differences = [a - b for a, b in zip(first, second, strict=True)]
    mean, count = fmean(differences), len(differences)
    half = float(scipy.stats.t.ppf(0.975, count - 1)) * stdev(differences) / count**0.5
    half = max(half, 1 - 0.05 ** (1 / count))
    most = 1 if all(0 <= value <= 1 for value in (*first, *second)) else inf
    return mean, max(mean - half, -most), min(mean + half, most)


def stored_difference(first: Sequence[float], second: Sequence[float]) -> dict[str, Any]:
    """The same, in the form that results have."""
    mean, *interval = paired_difference(first, second)
    return {"mean": mean, "interval": interval}


def is_clear(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether the interval and the sign test both say that one is better. The first alone is fooled by a few tasks."""
    _, low, high = paired_difference(first, second)
    ahead, behind = (sum(a > b for a, b in zip(*pair, strict=True)) for pair in ((first, second), (second, first)))
    if low <= 0 <= high or (ahead > behind) != (low > 0):
        return False
    return bool(scipy.stats.binomtest(ahead, ahead + behind).pvalue < 0.05)
