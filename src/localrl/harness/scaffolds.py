"""How proposed scaffolds are scored, and which is kept. Both rules are localrl's own."""

from collections.abc import Mapping, Sequence
from statistics import fmean, variance

from localrl.harness.entries import BestScaffold
from localrl.recipe.scaffold import Scaffold
from localrl.records import Group

_MEMORY = 0.8
"""What is left of a scaffold's lead at its next challenge."""


def rewards_under(groups: list[Group]) -> list[list[float]]:
    """The rewards under each scaffold of one task.

    Left out, a flagged episode would let a scaffold that invites cheating be judged on its survivors. So here it
    counts, as 0 or the task's worst reward.
    """
    worst = min([0.0, *(episode.reward for group in groups for episode in group if episode.is_counted)])
    return [[e.reward if e.is_counted else worst for e in group if not e.failed] for group in groups]


def challenged(kept: BestScaffold, tasks: Sequence[Mapping[Scaffold | None, Sequence[float]]]) -> BestScaffold:
    """The best challenger of a step takes over once the holder's lead is used up.

    Rewards are compared only within a task. A margin counts less its standard error, or the luckiest of several
    equal challengers would always win.
    """
    trials: dict[Scaffold | None, list[tuple[float, float]]] = {}
    for rewards in tasks:
        spread = fmean([variance(own) for own in rewards.values() if len(own) > 1] or [0.0])
        for scaffold, own in rewards.items():
            if scaffold != kept.scaffold and own and (held := rewards.get(kept.scaffold)):
                trial = fmean(own) - fmean(held), spread * (1 / len(own) + 1 / len(held))
                trials.setdefault(scaffold, []).append(trial)
    margins = {
        scaffold: (sum(margin for margin, _ in own) - sum(noise for _, noise in own) ** 0.5) / len(own)
        for scaffold, own in trials.items()
    }
    if not margins:
        return kept
    best = max(margins, key=margins.__getitem__)
    lead = _MEMORY * kept.lead - margins[best]
    return BestScaffold(kept.scaffold, lead) if lead >= 0 else BestScaffold(best, -lead)
