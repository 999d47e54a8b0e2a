"""A recipe's rewards, together."""

from collections.abc import Sequence
from typing import Any

from localrl.errors import InputError
from localrl.recipe.schema import GrpoSettings
from localrl.records import Group
from localrl.rewards.ranking import protected
from localrl.rewards.terms import Term

_PROTECTION = "protect_wins"


class Rewards:
    def __init__(self, settings: GrpoSettings) -> None:
        if _PROTECTION in settings.rewards:
            raise InputError(f"'{_PROTECTION}' is not a reward. Did you mean 'grpo.{_PROTECTION}'?")
        self._terms = [Term(name, term) for name, term in settings.rewards.items()]
        self._protect_wins = settings.protect_wins
        self.state: dict[str, dict[str, Any]] = {term.name: {} for term in self._terms}

    def score(self, groups: Sequence[Group], progress: float) -> None:
        """Fills in each episode's `rewards`. What the protection takes away is a term like the others."""
        episodes = [episode for group in groups for episode in group]
        if not episodes:
            return
        for term in self._terms:
            for episode, value in zip(episodes, term(episodes, progress, self.state[term.name]), strict=True):
                episode.rewards[term.name] = value
        for group in groups if self._protect_wins else ():
            totals = protected(
                [episode.reward for episode in group],
                [episode.won for episode in group],
                [len(episode.turns) >= episode.max_steps for episode in group],
            )
            for episode, total in zip(group, totals, strict=True):
                episode.rewards[_PROTECTION] = total - episode.reward
