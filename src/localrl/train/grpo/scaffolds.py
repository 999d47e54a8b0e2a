"""What a step of self-scaffolding trains on, and which scaffolds it keeps."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from localrl import console
from localrl.harness.experience import Experience
from localrl.harness.scaffolds import challenged, rewards_under
from localrl.recipe.grpo import ScaffoldingSettings
from localrl.recipe.scaffold import Scaffold
from localrl.records import Episode, Group
from localrl.rollout.search.scaffolding import ProposalRunner

_WARN_EVERY = 5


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
        kept = {kind: challenged(experience.kept_for(kind), tasks) for kind, tasks in by_kind.items()}
        return experience.with_scaffolds(kept)

    def metrics(self, step: int) -> dict[str, Any]:
        valid = [proposal.scaffold for runner in self._runners for proposal in runner.proposals if proposal.scaffold]
        if self.proposals and not valid and step % _WARN_EVERY == 1:
            why = self.proposals[0].reason or self.proposals[0].error
            console.warn(f"No proposed scaffold was valid. sft.scaffolds teaches the form. The first: {why}")
        return {"proposed": len(self.proposals), "valid": len(valid), "distinct": len(set(valid))}
