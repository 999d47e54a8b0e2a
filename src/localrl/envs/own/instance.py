"""An instance of the user's class, in the process that plays one episode with it."""

import asyncio
import dis
import inspect
import json
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, validate_call
from pydantic_core import to_jsonable_python

from localrl.envs.crashes import users_code
from localrl.recipe.section import first_problem
from localrl.records import Tool, clipped

_NOT_TOOLS = ("reset", "get_reward")
_OF_REWARDS = {"episodes", "completions", "solution_str"}
"""A function with one of these parameters is a reward, and no tool."""
_SCORES = ("get_reward", "won", "reward")
LONGEST_RESULT = 200_000
"""In characters. The middle of a longer one is left out here, before it is copied or tokenized."""
_VALIDATION = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


def warm_up() -> None:
    """Loads what pydantic and the user's openai client load on first use, or each episode would spend time on that."""

    def tool(number: int) -> None: ...

    validate_call(config=_VALIDATION)(tool)(1)
    if openai := sys.modules.get("openai"):
        with suppress(Exception), openai.OpenAI(api_key="unused") as client:  # It sends nothing.
            _ = client.chat.completions


class UserInstance:
    """One instance of the user's class, with its methods as tools. Or their whole file, with its functions as tools."""

    def __init__(self, factory: Callable[[], Any] | ModuleType, seed: int, as_json: bool = True) -> None:
        """A class that draws its task from the global generators draws the same one for all rollouts of a group."""
        random.seed(seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(seed % 2**32)
        self._as_json = as_json
        self._loop = asyncio.new_event_loop()
        self.world = factory if isinstance(factory, ModuleType) else factory()
        is_tool = _is_own_function if isinstance(factory, ModuleType) else _is_method
        names = (name for name in dir(self.world) if is_tool(self.world, name))
        self._methods = {name: getattr(self.world, name) for name in names if not name.startswith("__")}

    def describe(self, withheld: list[str]) -> dict[str, Any]:
        from transformers.utils import get_json_schema

        hidden = [name for name in self._methods if name[0] == "_" or name in (*_NOT_TOOLS, *withheld)]
        if is_file := isinstance(self.world, ModuleType):
            offered = getattr(self.world, "__all__", self._methods)
            rewards = [
                name for name, one in self._methods.items() if _OF_REWARDS & {*inspect.signature(one).parameters}
            ]
            hidden += [name for name in self._methods if name not in offered or name in rewards]
        tools: list[Tool] = [get_json_schema(method) for name, method in self._methods.items() if name not in hidden]
        codes = () if is_file else (inspect.unwrap(method).__code__ for method in self._methods.values())
        assigned = {op.argval for code in codes for op in dis.get_instructions(code) if op.opname == "STORE_ATTR"}
        kind = type(self.world)
        is_generated = (kind.__doc__ or "").startswith(f"{kind.__name__}(")  # A dataclass's, which shows its defaults.
        return {
            "instructions": "" if is_generated else inspect.cleandoc((self.world if is_file else kind).__doc__ or ""),
            "tools": tools,
            "hidden": hidden,
            "scores": "get_reward" in self._methods if is_file else bool({*dir(self.world), *assigned} & set(_SCORES)),
        }

    def reset(self, offered: dict[str, Any]) -> Any:
        if isinstance(self.world, ModuleType) and "reset" not in self._methods:
            return None
        parameters = inspect.signature(self.world.reset).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        spelling = {name.lower(): name for name in parameters}
        named = {spelling.get(name.lower(), name): value for name, value in offered.items()}
        wanted = {name: value for name, value in named.items() if takes_any or name in parameters}
        with users_code():
            result = self._awaited(self.world.reset(**wanted))
        return clipped(result, LONGEST_RESULT) if isinstance(result, str) else result

    def use(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool, bool]:
        """The result, whether it is no error, and whether the episode is over. Errors are the model's to read."""
        try:
            tool = validate_call(config=_VALIDATION)(self._methods[name])
            result, valid = _text(self._awaited(tool(**arguments)), self._as_json), True
        except ValidationError as error:
            result, valid = f"{': '.join(first_problem(error))}.", False
        except (Exception, SystemExit) as error:
            result, valid = f"{type(error).__name__}: {error}", False
        text = clipped(result, LONGEST_RESULT).encode(errors="replace").decode()
        return text, valid, self._is_set("won") or self._is_set("done")

    def score(self) -> Any:
        """Only `get_reward` can abstain, with None. It raises `Crash`."""
        with users_code():
            name = next((name for name in _SCORES if hasattr(self.world, name)), None)
            found = getattr(self.world, name) if name else None
            return self._awaited(found()) if name == "get_reward" and callable(found) else found or 0

    def _is_set(self, flag: str) -> bool:
        with suppress(Exception):  # A property that raises does so again when the episode is scored.
            return not callable(value := getattr(self.world, flag, False)) and bool(value)
        return False

    def _awaited(self, result: Any) -> Any:
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result


def _is_method(world: Any, name: str) -> bool:
    """As for TRL, class methods count and static ones do not. No property is evaluated."""
    found = inspect.getattr_static(world, name, None)
    can_be_called = isinstance(found, classmethod) or callable(found)
    return can_be_called and (inspect.isfunction(found) or inspect.ismethod(getattr(world, name)))


def _is_own_function(module: Any, name: str) -> bool:
    """It is defined in the file, or imported and named in `__all__`."""
    found = getattr(module, name)
    is_function = callable(found) and not inspect.isclass(found) and inspect.isfunction(inspect.unwrap(found))
    return is_function and (found.__module__ == module.__name__ or name in getattr(module, "__all__", ()))


def _text(result: Any, as_json: bool) -> str:
    blocks = result if isinstance(result, list) else []
    if blocks and all(isinstance(block, dict) and block.get("type") == "text" for block in blocks):
        return "".join(block["text"] for block in blocks)
    if as_json and (isinstance(result, dict | list | tuple | BaseModel) or is_dataclass(result)):
        with suppress(ValueError):  # Such as a cycle, or bytes that are not text.
            return json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)
    return str(result)
