"""Loads a reward function, checks its settings, and calls it."""

import inspect
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from localrl.envs.protocol import EnvFailure
from localrl.envs.trl_form import SUPPLIED, TrlFunction, finite, results_of
from localrl.errors import InputError, RunError, suggest
from localrl.recipe.grpo import RewardSettings
from localrl.recipe.importing import import_callable, import_file
from localrl.recipe.lookup import find
from localrl.records import Episode

_SUPPLIED = ("episodes", "progress", "state")


class Term:
    """A function that is given, by name, whichever it asks for of the batch's `episodes`, the share of training
    that is done (`progress`) and a dictionary of its own that is kept in checkpoints (`state`).

    For each episode it returns a number, or a list with one for each turn.
    One that does not ask for `episodes` is in TRL's form.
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
        usually = bool(self._trl) or name == "success" or bool(settings.file and not can_win)
        self.grades = usually if settings.is_cost is None else not settings.is_cost
        """Whether it says how well the task was done, and is not a cost."""
        self._check_settings()

    def require_inputs(self, columns: Collection[str], has_world: bool) -> None:
        if self._trl:
            self._trl.require_inputs(f"grpo.rewards.{self.name}", columns, self._settings, has_world)

    def __call__(self, episodes: Sequence[Episode], step: int, steps: int, state: dict[str, Any]) -> list[float]:
        """Returns each episode's total. What is given for a turn is also added to that turn's `reward`."""
        try:
            if self._trl:
                values = self._trl(episodes, step - 1, steps, **self._settings)
                state.update(self._trl.logged)
            else:
                supplied = dict(zip(_SUPPLIED, (episodes, (step - 1) / max(steps - 1, 1), state), strict=True))
                wanted = {name: value for name, value in supplied.items() if name in self._parameters}
                results = results_of(self.name, lambda: self._function(**wanted, **self._settings), len(episodes))
                values = finite(self.name, map(self._total, episodes, results))
        except EnvFailure as failure:
            raise RunError(f"The reward '{self.name}' could not read an environment. {failure}") from None
        return [self._weight * value for value in values]

    def _total(self, episode: Episode, result: Any) -> Any:
        if not isinstance(result, list):
            return result
        if len(result) != len(episode.turns):
            raise RunError(f"The reward '{self.name}' returned {len(result)} values for {len(episode.turns)} turns.")
        for turn, value in zip(episode.turns, values := finite(self.name, result), strict=True):
            turn.reward += self._weight * value
        return math.fsum(values)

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
