"""How much better each turn did than its group."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from localrl.recipe.grpo import GrpoSettings
from localrl.records import Episode, Group

_ROUNDING = 1e-9


def centred(values: Sequence[float], scale: bool = False) -> list[float]:
    """Values less their mean. Dividing by the deviation would make a small price count as much as a win."""
    array = np.asarray(values, dtype=np.float64)
    if np.ptp(array) < _ROUNDING:
        return [0.0] * len(array)
    deviation = array.std(ddof=1) + 1e-4 if scale else 1.0
    return [float(value) for value in (array - array.mean()) / deviation]


def turn_advantages(group: Group, settings: GrpoSettings) -> list[list[float]]:
    """For each episode, an advantage for each turn.

    The price of a needless call falls on that turn alone, and the rest of the reward is compared with the group's.
    Step credit follows GiGPO: turns that were taken from the same state are also compared with each other, by their
    discounted returns.
    """
    overall = centred([_shared(episode) for episode in group], settings.scale_advantages)
    advantages = [
        [value + turn.reward if turn.needless else value for turn in episode.turns]
        for episode, value in zip(group, overall, strict=True)
    ]
    if settings.step_credit:
        by_state = defaultdict(list)
        for index, episode in enumerate(group):
            for turn, state in enumerate(_states(episode)):
                by_state[state].append((index, turn))
        for steps in by_state.values():
            returns = [_discounted(group[index], turn, settings.discount) for index, turn in steps]
            for (index, turn), value in zip(steps, centred(returns, settings.scale_advantages), strict=True):
                advantages[index][turn] += settings.step_credit * value
    return advantages


def _shared(episode: Episode) -> float:
    return episode.reward - sum(turn.reward for turn in episode.turns if turn.needless)


def _discounted(episode: Episode, turn: int, discount: float) -> float:
    # Discounting a negative reward would favour dragging an episode out, and discounting a loss, giving it up.
    reward = _shared(episode)
    return reward * discount ** (len(episode.turns) - 1 - turn) if episode.won and reward > 0 else reward


def _states(episode: Episode) -> list[Hashable]:
    """Before each turn: the world's last real observation, and the harness's answers since."""
    states: list[Hashable] = []
    state: tuple[str, ...] = (episode.opening,)
    for turn in episode.turns:
        states.append(state)
        if turn.valid:
            state = (*state, turn.observation) if turn.harness else (turn.observation,)
    return states
