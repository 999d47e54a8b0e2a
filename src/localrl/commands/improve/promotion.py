"""Whether a new model takes the place of the best so far."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from scipy import stats

from localrl.evaluation.intervals import stored_difference, success_interval
from localrl.recipe.improving import ImproveSettings
from localrl.records import Episode


def by_kind(episodes: Sequence[Episode]) -> dict[str, tuple[int, int]]:
    """Wins and tasks."""
    scored = [episode for episode in episodes if not episode.failed]
    kinds = {kind: [e.won for e in scored if e.task.kind == kind] for kind in sorted({e.task.kind for e in scored})}
    return {kind: (sum(wins), len(wins)) for kind, wins in kinds.items()}


def scores(episodes: Sequence[Episode]) -> dict[str, Any]:
    def score(wins: int, tasks: int) -> dict[str, Any]:
        return {"episodes": tasks, "success": wins / tasks, "interval": list(success_interval(wins, tasks))}

    kinds = by_kind(episodes)
    total = score(*map(sum, zip(*kinds.values(), strict=True)))
    return total | {"kinds": {kind: score(*counts) for kind, counts in kinds.items()}}


def decide(old: Sequence[Episode], new: Sequence[Episode], settings: ImproveSettings) -> dict[str, Any]:
    """A task that only the new model could not play counts as lost, as its actions may be the cause."""
    pairs = [(a, replace(b, ending="lost") if b.failed else b) for a, b in zip(old, new, strict=True) if not a.failed]
    gained, lost = (sum(b.won > a.won for a, b in pairs), sum(a.won > b.won for a, b in pairs))
    chance = float(stats.binomtest(gained, gained + lost, alternative="greater").pvalue) if gained else 1.0
    before, after = by_kind([a for a, _ in pairs]), by_kind([b for _, b in pairs])
    fewer = {kind: wins - after[kind][0] for kind, (wins, _) in before.items()}
    # Of a kind with few tasks, one alone is past the margin, and would let chance undo any gain.
    falls = {kind: 0 if n == 1 and settings.margin else n / before[kind][1] for kind, n in fewer.items()}
    counted = f"It won {gained} tasks that the best model lost, and lost {lost} that it won"
    if gained <= lost or chance > settings.significance:
        promoted, reason = False, f"{counted}, which is no clear gain (p = {chance:.2g})."
    elif falls[worst := max(falls, key=falls.__getitem__)] > settings.margin:
        promoted, reason = False, f"{counted}, but '{worst}' fell by {100 * falls[worst]:.1f} points, past the margin."
    else:
        promoted, reason = True, f"{counted} (p = {chance:.2g}), and no capability fell past the margin."
    wins = [[float(pair[side].won) for pair in pairs] for side in (1, 0)]
    difference = stored_difference(*wins) if len(pairs) > 1 else None
    return {"promoted": promoted, "reason": reason, "gained": gained, "lost": lost, "difference": difference}
