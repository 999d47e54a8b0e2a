"""Loads a reward function, checks its settings, and calls it."""

import inspect
import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from localrl.envs.crashes import Crash
from localrl.envs.protocol import EnvFailure
from localrl.envs.trl_form import SUPPLIED, TrlFunction, finite, results_of
from localrl.errors import InputError, RunError, suggest
from localrl.recipe.grpo import RewardSettings
from localrl.recipe.importing import import_callable, import_file
from localrl.recipe.lookup import bundled_folder, find
from localrl.records import Episode, Task, clipped

_SUPPLIED = ("episodes", "progress", "state")


class Term:
    """One reward function, with its weight and its settings.

    The function is given whichever of these it names: the batch's `episodes`, the share of training that is done
    (`progress`), and a dictionary of its own that is kept in checkpoints (`state`). For each episode it returns a
    number, or a list with one for each turn. A function without `episodes` is in TRL's form, or verl's.
    """

    def __init__(self, name: str, settings: RewardSettings, can_win: bool = True) -> None:
        self.name = name
        self._weight = settings.weight
        key = f"grpo.rewards.{name}"
        module = import_file(Path(settings.file) if settings.file else find("reward_fns", name), key)
        self._function = import_callable(module, name, key)
        self._parameters = inspect.signature(self._function).parameters
        self._settings = dict(settings.model_extra or {})
        self._trl = None if "episodes" in self._parameters else TrlFunction(self._function, name)
        self._is_cost = settings.is_cost
        if self._is_cost is None:
            if self._trl or name == "success" or (settings.file and not can_win):
                self._is_cost = False
            elif (bundled_folder("reward_fns") / f"{name}.py").is_file():  # By name, as `localrl init` copies them.
                self._is_cost = True
        self._check_settings()

    @property
    def may_grade(self) -> bool:
        """Whether it can say how well the task was done."""
        return not self._is_cost

    def credit(self, value: float) -> float:
        """The part of one of its values that is no cost. Where nothing says which it gives, the sign does."""
        return max(value, 0.0) if self._is_cost is None else 0.0 if self._is_cost else value

    def require_inputs(self, tasks: Sequence[Task], has_world: bool) -> None:
        if self._trl:
            self._trl.require_inputs(f"grpo.rewards.{self.name}", tasks, self._settings, has_world)

    def __call__(self, episodes: Sequence[Episode], step: int, steps: int, state: dict[str, Any]) -> list[float | None]:
        """Each episode's total, or None where it does not apply. What is given for a turn is added to its `reward`."""
        before = deepcopy(state)
        try:
            results = self._results(episodes, step=step, steps=steps, state=state)
        except EnvFailure as failure:
            raise RunError(f"The reward '{self.name}' could not be computed. {failure}") from None
        except Crash as crash:
            culprit = _first_to_raise(crash, episodes, partial(self._results, step=step, steps=steps, state=before))
            where = _named(culprit, step) if culprit else f"That was at step {step}, and on no episode alone."
            raise RunError(f"The reward '{self.name}' raised {crash}\n{where}") from crash.__cause__
        totals = []
        for episode, result in zip(episodes, results, strict=True):
            try:
                totals.append(self._total(episode, result))
            except RunError as error:
                raise RunError(f"{error}\n{_named(episode, step)}") from None
        return totals

    def _results(self, episodes: Sequence[Episode], step: int, steps: int, state: dict[str, Any]) -> list[Any]:
        if self._trl:
            results = self._trl(episodes, step - 1, steps, **self._settings)
            state.update(self._trl.logged)
            return results
        supplied = dict(zip(_SUPPLIED, (episodes, (step - 1) / max(steps - 1, 1), state), strict=True))
        wanted = {name: value for name, value in supplied.items() if name in self._parameters}
        return results_of(self.name, lambda: self._function(**wanted, **self._settings), len(episodes))

    def _total(self, episode: Episode, result: Any) -> float | None:
        if (self._trl and result is None) or (self.name == "success" and episode.ungraded == "abstained"):
            return None
        if self._trl or not isinstance(result, list):
            return self._weight * finite(self.name, result)
        if len(result) != len(episode.turns):
            raise RunError(f"The reward '{self.name}' returned {len(result)} values for {len(episode.turns)} turns.")
        values = [finite(self.name, value) for value in result]
        for turn, value in zip(episode.turns, values, strict=True):
            turn.reward += self._weight * value
        return self._weight * math.fsum(values)

    def _check_settings(self) -> None:
        key = f"grpo.rewards.{self.name}"
        if self._trl and not self._trl.takes_any and not set(SUPPLIED) & set(self._parameters):
            raise InputError(f"{key}: the function must have a parameter named 'episodes' or 'completions'.")
        own = {
            name: parameter
            for name, parameter in self._parameters.items()
            if name not in (SUPPLIED if self._trl else _SUPPLIED)
            and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }
        for name, value in self._settings.items():
            if name not in own:
                raise InputError(f"Unknown key '{key}.{name}'. {suggest(name, [*own, *RewardSettings.model_fields])}")
            if annotation := self._annotation(own[name]):
                strict = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
                try:
                    TypeAdapter(annotation, config=strict).validate_python(value)
                except ValidationError as error:
                    problem = error.errors()[0]["msg"].replace("Input should", "must")
                    raise InputError(f"{key}.{name}: {problem}, not {value!r}.") from None
        for name, parameter in () if self._trl else own.items():
            if parameter.default is parameter.empty and name not in self._settings:
                raise InputError(f"{key}.{name} is required.")

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        """None if there is none, or if it names something that only a type checker imports."""
        if parameter.annotation is parameter.empty:
            return None
        holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
        try:
            return get_type_hints(holder, getattr(self._function, "__globals__", {}), include_extras=True)["value"]
        except NameError:
            return None


def _first_to_raise(crash: Crash, episodes: Sequence[Episode], call: Callable[[list[Episode]], Any]) -> Episode | None:
    """A function gets a whole batch, so only calling it again on each episode can tell which it failed on."""
    for episode in episodes:
        try:
            call([episode])
        except (Crash, EnvFailure, RunError) as again:
            if str(again) == str(crash):
                return episode
    return None


def _named(episode: Episode, step: int) -> str:
    last = episode.turns[-1] if episode.turns else None
    reply = (last.message["content"] or (last.action.text if last.action else "")) if last else ""
    return (
        f"That was at step {step}, in an episode of task {episode.task.id}, "
        f"which begins {episode.opening[:100]!r} and whose last reply is {clipped(reply, 300)!r}."
    )
