"""Wins, less their needless calls, as examples to learn by likelihood beside the GRPO loss.

GRPO can only weigh what was sampled. Once the model always makes a call, no rollout shows that it could be skipped.
"""

from collections.abc import Sequence
from itertools import zip_longest
from random import Random
from statistics import fmean

import numpy as np

from localrl.models.packing import segments
from localrl.records import Episode, Group
from localrl.rewards.combined import Rewards
from localrl.train.grpo.counterfactual import Counterfactual, Cut
from localrl.train.grpo.gradient import TrainingSample
from localrl.train.grpo.hindsight import worth

REPLAY_STEPS = 8
"""How long a win can be replayed. Where wins are rare, one that was luck must not be learned for ever."""
_QUESTIONS = ("recall", "track")
_HEAVIEST_QUESTION = 4.0
_ROUNDING = 1e-9


class Imitation:
    """Makes supervised samples from a step's wins, and from a buffer of earlier ones."""

    def __init__(self, counterfactual: Counterfactual, rewards: Rewards, weight: float) -> None:
        self._counterfactual, self._rewards, self._weight = counterfactual, rewards, weight
        self.replay_buffer: list[Episode] = []
        """A win from each recent group that had one."""

    def examples(self, groups: Sequence[Group], step: int, seed: int) -> list[list[TrainingSample]]:
        """For each group, those of its own wins and of an earlier one.

        A task weighs as much as a whole group, however few of its rollouts won, so that hard tasks are not drowned.
        """
        rng, fresh = Random(seed), [self._wins_of(group) for group in groups]
        earlier = [win for win in self.replay_buffer if step - _step_of(win) <= REPLAY_STEPS]
        replayed = rng.sample(earlier, min(len(groups), len(earlier)))
        self.replay_buffer = earlier + [rng.choice(wins) for wins in fresh if wins]
        return [
            [example for win in wins for example in self._of_win(win, len(group) / len(wins))]
            + (self._of_win(old, len(group)) if old and any(episode.turns for episode in group) else [])
            for group, wins, old in zip_longest(groups, fresh, replayed)
        ]

    def _wins_of(self, group: Group) -> list[Episode]:
        """Those graded no worse than their group. Costs do not choose, as the cheapest win is often a lucky guess.

        There are none where all did equally well with no priced call, which leaves nothing to teach.
        """
        if not any(episode.won for episode in group):
            return []
        grades = [self._rewards.earned(episode) for episode in group]
        if np.ptp(grades) < _ROUNDING and not any(map(self._rewards.prices, group)):
            return []
        return [e for e, grade in zip(group, grades, strict=True) if e.won and grade > fmean(grades) - _ROUNDING]

    def _of_win(self, episode: Episode, weight: float) -> list[TrainingSample]:
        """Invalid actions stay in the context, and are not imitated."""
        cut = Cut(number for number, turn in enumerate(episode.turns) if turn.needless)
        learned = [number for number, turn in enumerate(episode.turns) if turn.valid and number not in cut]
        told = self._counterfactual.tokens(episode, cut, learned)
        weights = [[self._weight * weight * self._emphasis(episode, n)] * len(told[n].reply) for n in told]
        return [
            TrainingSample.to_imitate(segment, [one for turn in segment.turns for one in weights[turn]])
            for segment in segments(told.values())
        ]

    def _emphasis(self, episode: Episode, number: int) -> float:
        """A question is cut whenever its answer happened to be the expected one, which no model knows beforehand.

        So one that was kept counts as many times as it repaid its price, and asking survives where it pays on average.
        """
        turn = episode.turns[number]
        if turn.value is None or not turn.action or not (turn.read_only or turn.action.name in _QUESTIONS):
            return 1.0
        return min(worth(turn.value) / self._rewards.prices(episode)[number], _HEAVIEST_QUESTION)


def _step_of(episode: Episode) -> int:
    """The step that follows the newest weights that played it."""
    return 1 + max((version for tokens in episode.tokens() for version in tokens.versions), default=0)
