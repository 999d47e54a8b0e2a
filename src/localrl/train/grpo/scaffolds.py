"""What a step of self-scaffolding trains on, and which scaffolds it keeps. The rules for both are localrl's own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import Any

from localrl import console
from localrl.harness.entries import BestScaffold
from localrl.harness.experience import Experience
from localrl.recipe.grpo import ScaffoldingSettings
from localrl.recipe.scaffold import Scaffold
from localrl.records import Episode, Group
from localrl.rollout.search.scaffolding import ProposalRunner

_WARN_EVERY = 5
_MEMORY = 0.8
"""What is left of a scaffold's lead at its next challenge."""


class ScaffoldStep:
    """One step's proposed scaffolds and their rollouts. Make it once the rollouts have their rewards."""

    def __init__(self, runners: Sequence[ProposalRunner], settings: ScaffoldingSettings) -> None:
        self._runners = runners
        self._played = [[[one.episode for one in group] for group in runner.groups] for runner in runners]
        self._rewards = [rewards_under(groups) for groups in self._played]
        self.proposals: list[Episode] = [proposal.episode for runner in runners for proposal in runner.proposals]
        for runner, rewards in zip(runners, self._rewards, strict=True):
            means = [fmean(own) if own else None for own in rewards]
            worst = min((mean for mean in means if mean is not None), default=0.0)
            for proposal, mean in zip(runner.proposals, means[1:], strict=False):
                if (reward := mean if proposal.scaffold else worst - settings.invalid) is None:
                    proposal.episode.ending, proposal.episode.error = "failed", "None of its rollouts could be played."
                elif proposal.episode.is_counted:
                    proposal.episode.rewards["scaffold"] = settings.credit * reward

    def groups(self) -> list[Group]:
        """A rollout is compared with those under the same scaffold, and a proposal with the task's other proposals."""
        rollouts = [group for groups in self._played for group in groups]
        proposals = [[proposal.episode for proposal in runner.proposals] for runner in self._runners]
        return [[episode for episode in group if episode.is_counted] for group in (*rollouts, *proposals)]

    def keep(self, experience: Experience) -> Experience:
        by_kind: dict[str, list[dict[Scaffold | None, list[float]]]] = defaultdict(list)
        for runner, rewards in zip(self._runners, self._rewards, strict=True):
            played = [runner.last, *(proposal.scaffold or runner.last for proposal in runner.proposals)]
            by_scaffold: dict[Scaffold | None, list[float]] = defaultdict(list)
            by_kind[runner.episode.task.kind].append(by_scaffold)
            for scaffold, own in zip(played, rewards, strict=False):
                by_scaffold[scaffold] += own
        kept = {kind: challenged(experience.scaffolds.get(kind, BestScaffold()), own) for kind, own in by_kind.items()}
        return experience.with_scaffolds(kept)

    def metrics(self, step: int) -> dict[str, Any]:
        valid = [proposal.scaffold for runner in self._runners for proposal in runner.proposals if proposal.scaffold]
        if self.proposals and not valid and step % _WARN_EVERY == 1:
            why = self.proposals[0].reason or self.proposals[0].error
            console.warn(f"No proposed scaffold was valid. sft.scaffolds teaches the form. The first: {why}")
        return {"proposed": len(self.proposals), "valid": len(valid), "distinct": len(set(valid))}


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
