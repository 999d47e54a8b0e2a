"""How the next round's budget is shared among capabilities."""

from collections.abc import Mapping

from localrl.rollout.task_order import apportioned


def allocate(results: Mapping[str, tuple[int, int]], floor: float) -> dict[str, float]:
    """From wins and tasks. Each gets `floor` of an even share, and the rest goes by the rate of failure.

    That rate is Laplace's, so a capability that was never scored counts as half failed, and none as perfect.
    """
    needs = {name: (tasks - wins + 1) / (tasks + 2) for name, (wins, tasks) in results.items()}
    return {name: floor / len(needs) + (1 - floor) * need / sum(needs.values()) for name, need in needs.items()}


def quotas(shares: Mapping[str, float], budget: int) -> dict[str, int]:
    """Whole numbers, with at least one for each while the budget lasts."""
    counts = apportioned(shares, budget)
    for name in sorted(counts, key=lambda name: -shares[name]):
        richest = max(counts, key=counts.__getitem__)
        if not counts[name] and counts[richest] > 1:
            counts[name], counts[richest] = 1, counts[richest] - 1
    return counts
