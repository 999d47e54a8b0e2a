"""The user's own environment: a class with `reset`, whose other public methods are the tools."""

import inspect
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

from pydantic import ValidationError, validate_call

from localrl.envs.protocol import EnvFailure, Expert, Outcome, Percept, tasks_of
from localrl.errors import InputError, RunError
from localrl.recipe.importing import import_callable, import_file
from localrl.recipe.schema import ToolsSettings
from localrl.records import ACT, HARNESS_PARAMETERS, Action, Task, Tool


class Tools:
    def __init__(self, settings: ToolsSettings, as_text: bool) -> None:
        module = import_file(Path(settings.file), "env.file")
        self._factory = import_callable(module, settings.factory, "env.factory", "class")
        self._expert = import_callable(module, settings.expert, "env.expert") if settings.expert else None
        self._settings = settings
        self.max_steps = settings.max_steps
        self.instructions = inspect.cleandoc(self._factory.__doc__ or "")
        try:
            first = _Game(self._factory, 0)
        except EnvFailure as failure:
            raise InputError(f"env.factory: {failure}") from None
        self.tools = [_schema(name, method, as_text) for name, method in first.methods.items()]
        if not self.tools:
            raise InputError(f"env.factory: {settings.factory} has no public method but reset, so it has no tools.")

    def tasks(self, split: str) -> list[Task]:
        count = self._settings.seeds
        seeds = {"train": range(count - count // 5), "seen": range(count - count // 5, count), "unseen": range(0)}

        def pool(name: str) -> list[Task]:
            return [Task(str(seed), self._settings.factory) for seed in seeds[name]]

        return tasks_of(split, pool, self._settings.validation_tasks)

    def start(self, task: Task) -> "_Game":
        return _Game(self._factory, int(task.id))

    def perceive(self, observation: str) -> Percept:
        return Percept(goal=observation)

    def expert(self, opening: str, steps_left: Callable[[], int], rng: Random) -> Expert:
        assert self._expert
        answer = None
        try:
            moves = self._expert(opening)
            while True:
                name, arguments = moves.send(answer)
                answer = yield Action(name, dict(arguments))
        except StopIteration:
            return
        except Exception as error:
            raise RunError(f"env.expert must yield (tool, arguments), and raised {_named(error)}") from error

    def close(self) -> None:
        """It holds nothing."""


class _Game:
    def __init__(self, factory: Callable[[], Any], seed: int) -> None:
        try:
            self._world = factory()
            self.opening = self._world.reset(seed=seed)
        except Exception as error:
            raise EnvFailure(f"making it and calling reset(seed={seed}) raised {_named(error)}") from error
        if not isinstance(self.opening, str):
            raise EnvFailure(f"reset(seed={seed}) must return the task as text, and returned {self.opening!r}.")
        names = (name for name, _ in inspect.getmembers(type(self._world), inspect.isfunction))
        self.methods = {name: getattr(self._world, name) for name in names if name[0] != "_" and name != "reset"}

    def step(self, action: Action) -> Outcome:
        """A tool's error is the model's to read, as is an argument of the wrong type."""
        try:
            result = validate_call(self.methods[action.name])(**action.arguments)
        except ValidationError as error:
            problem = error.errors()[0]
            return Outcome(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.", valid=False)
        except Exception as error:
            return Outcome(_named(error), valid=False)
        won = bool(getattr(self._world, "won", False))
        return Outcome(str(result), done=won or bool(getattr(self._world, "done", False)), won=won)

    def close(self) -> None:
        """It holds nothing."""


def _schema(name: str, method: Callable[..., Any], as_text: bool) -> Tool:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    if name == ACT or name in HARNESS_PARAMETERS:
        raise InputError(f"env.factory: localrl has an action named {name} already. Rename the method.")
    if name in ("done", "won"):
        raise InputError(f"env.factory: {name} is the attribute that ends an episode. Rename the method.")
    if inspect.iscoroutinefunction(method):
        raise InputError(f"env.factory: {name} is async, and a tool must be a plain method.")
    try:
        schema: Tool = get_json_schema(method)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise InputError(f"env.factory: a tool needs type hints, and a docstring with `Args:`. {error}") from None
    parameters = schema["function"]["parameters"]
    parameters.setdefault("required", [])
    schema["function"].pop("return", None)
    if as_text and (len(parameters["properties"]) != 1 or not name.islower()):
        raise InputError(
            f"In text, a tool has a lower-case name and one argument, unlike {name}. Set agent.actions=tools."
        )
    return schema


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
