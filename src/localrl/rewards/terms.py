"""Loads a reward function, checks its settings, and calls it."""

import inspect
import math
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from localrl.errors import InputError, RunError, suggest
from localrl.recipe.importing import import_callable, import_file
from localrl.recipe.lookup import find
from localrl.recipe.schema import RewardSettings
from localrl.records import Episode

_SUPPLIED = ("episodes", "progress", "state")


class Term:
    """A function that is given, by name, whichever it asks for of the batch's `episodes`, the share of training
    that is done (`progress`) and a dictionary of its own that is kept in checkpoints (`state`)."""

    def __init__(self, name: str, settings: RewardSettings) -> None:
        self.name = name
        self._weight = settings.weight
        key = f"grpo.rewards.{name}"
        module = import_file(Path(settings.file) if settings.file else find("reward_fns", name), key)
        self._function = import_callable(module, name, key)
        self._parameters = inspect.signature(self._function).parameters
        self._settings = dict(settings.model_extra or {})
        self._check_settings()

    def __call__(self, episodes: Sequence[Episode], progress: float, state: dict[str, Any]) -> list[float]:
        supplied = dict(zip(_SUPPLIED, (episodes, progress, state), strict=True))
        wanted = {name: value for name, value in supplied.items() if name in self._parameters}
        try:
            values = list(self._function(**wanted, **self._settings))
        except Exception as error:
            raise RunError(f"The reward '{self.name}' raised {type(error).__name__}: {error}") from error
        if len(values) != len(episodes):
            raise RunError(f"The reward '{self.name}' returned {len(values)} values for {len(episodes)} episodes.")
        if bad := [value for value in values if not isinstance(value, Real) or not math.isfinite(value)]:
            raise RunError(f"The reward '{self.name}' returned {bad[0]!r}, which is not a finite number.")
        return [self._weight * float(value) for value in values]

    def _check_settings(self) -> None:
        key = f"grpo.rewards.{self.name}"
        if "episodes" not in self._parameters:
            raise InputError(f"{key}: the function must have a parameter named 'episodes'.")
        own = {
            name: parameter
            for name, parameter in self._parameters.items()
            if name not in _SUPPLIED and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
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
        for name, parameter in own.items():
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
