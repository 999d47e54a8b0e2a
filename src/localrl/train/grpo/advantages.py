"""Advantages: how much better each turn did than its group, by the built-in estimator or the user's function."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from localrl.envs.crashes import described
from localrl.envs.trl_form import scalar
from localrl.errors import InputError, RunError
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.importing import import_callable, import_file
from localrl.records import Episode, Group

Estimator = Callable[[Group], list[list[float]]]
"""For each episode of a group, an advantage for each turn."""
_ROUNDING = 1e-9


def load_estimator(settings: GrpoSettings) -> Estimator:
    """The function of `grpo.advantage`, or else `turn_advantages`. It needs no model, so it can be checked first."""
    if (own := settings.advantage) is None:
        return partial(turn_advantages, settings=settings)
    key, path = "grpo.advantage", Path(own.file)
    function = import_callable(import_file(path, key), own.function, key)
    name = f"{key}: '{own.function}' in {path.name}"
    if inspect.iscoroutinefunction(function):
        raise InputError(f"{name} cannot be async.")
    try:
        inspect.signature(function).bind([])
    except TypeError as error:
        raise InputError(f"{name} must take one argument, a group's episodes: {error}.") from None
    return partial(_call_users_function, function, name)


def _call_users_function(function: Callable[[Group], Any], name: str, group: Group) -> list[list[float]]:
    where = f"That was for a group of task {group[0].task.id}."
    try:
        values = scalar(function(list(group)))
    except (Exception, SystemExit) as error:
        raise RunError(f"{name} raised {described(error)}\n{where}") from error
    if not isinstance(values, list | tuple) or len(values) != len(group):
        raise RunError(f"{name} returned {values!r:.80}, and not an entry for each of {len(group)} episodes. {where}")
    advantages = []
    for episode, value in zip(group, map(scalar, values), strict=True):
        turns = len(episode.turns)
        numbers = list(map(scalar, value)) if isinstance(value, list | tuple) else [value] * turns
        if len(numbers) != turns or not all(isinstance(one, Real) and math.isfinite(one) for one in numbers):
            wanted = f"a finite number, or one for each of an episode's {turns} turns"
            raise RunError(f"{name} returned {value!r:.80} where it must give {wanted}. {where}")
        advantages.append([float(number) for number in numbers])
    return advantages


def centred(values: Sequence[float], scale: bool = False) -> list[float]:
    """Values less their mean. Dividing by the standard deviation would make a small price count as much as a win."""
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
