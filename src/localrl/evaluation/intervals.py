"""95% confidence intervals."""

from collections.abc import Sequence
from statistics import fmean, stdev

from scipy import stats


def success_interval(wins: int, episodes: int) -> tuple[float, float]:
    """Wilson's, which stays honest at 0% and 100%."""
    low, high = stats.binomtest(wins, episodes).proportion_ci(method="wilson")
    return float(low), float(high)


def paired_difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float, float]:
    """The mean of first minus second over the same tasks, and the ends of Student's interval for it."""
    differences = [a - b for a, b in zip(first, second, strict=True)]
    mean, count = fmean(differences), len(differences)
    half = float(stats.t.ppf(0.975, count - 1)) * stdev(differences) / count**0.5
    return mean, mean - half, mean + half
