"""Calls a reward function that was written for TRL, `fn(completions, **kwargs)`, and checks what any reward returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from numbers import Real
from types import SimpleNamespace
from typing import Any

from localrl.envs.protocol import EnvFailure
from localrl.errors import InputError, RunError
from localrl.records import Episode, Message

SUPPLIED = ("prompts", "completions", "completion_ids", "environments", "trainer_state", "log_metric", "log_extra")


class TrlFunction:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self._name = name
        parameters = inspect.signature(function).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.logged: dict[str, float] = {}
        """What the last call gave to `log_metric`."""

    def require_inputs(self, key: str, columns: Collection[str], settings: Collection[str], has_world: bool) -> None:
        given = {*SUPPLIED, *settings, *(column.lower() for column in columns)}
        given -= set() if has_world else {"environments"}
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in given and name.lower() not in given:
                have = ", ".join(sorted(columns)) or "none"
                need = "env.name=tools" if name == "environments" else f"a setting or a column of that name ({have})"
                raise InputError(f"{key}: {self._name} takes '{name}', which needs {need}.")

    def __call__(self, episodes: Sequence[Episode], step: int = 0, steps: int = 0, **settings: Any) -> list[float]:
        self.logged = {}
        names = {name.lower(): name for name in self._named}
        columns = dict.fromkeys(name for episode in episodes for name in episode.task.row if name != "prompt")
        offered: dict[str, Any] = {
            names.get(name.lower(), name): [deepcopy(episode.task.row.get(name)) for episode in episodes]
            for name in columns
        }
        offered |= {
            "prompts": [episode.task.row["prompt"] if _is_plain(episode) else episode.prompt for episode in episodes],
            "completions": [_completion(episode) for episode in episodes],
            "completion_ids": [[id for t in e.standing_turns if t.tokens for id in t.tokens.reply] for e in episodes],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: self.logged.update({name: float(value)}),
            "log_extra": lambda name, values: None,
        }
        if any(episode.world is not None for episode in episodes):
            offered["environments"] = [episode.world for episode in episodes]
        wanted = {name: value for name, value in offered.items() if self.takes_any or name in self._named}
        return values_of(self._name, lambda: self._function(**wanted | settings), len(episodes), may_abstain=True)


def values_of(name: str, call: Callable[[], Any], count: int, may_abstain: bool = False) -> list[float]:
    """With `may_abstain`, None means that the reward does not apply, and adds nothing."""
    return finite(name, [0.0 if value is None and may_abstain else value for value in results_of(name, call, count)])


def results_of(name: str, call: Callable[[], Any], count: int) -> list[Any]:
    """One for each episode, of any kind."""
    try:
        result = call()
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # A notebook has a loop running already.
                result = thread.submit(asyncio.run, result).result()
        values = list(result) if isinstance(result, Iterable) and not isinstance(result, str | dict) else None
    except EnvFailure:
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"The reward '{name}' raised {type(error).__name__}: {error}") from error
    if values is None:
        raise RunError(f"The reward '{name}' must return a list of numbers, and returned {result!r:.80}.")
    if len(values) != count:
        raise RunError(f"The reward '{name}' returned {len(values)} values for {count} episodes.")
    return values


def finite(name: str, values: Iterable[Any]) -> list[float]:
    numbers = [_scalar(value) for value in values]
    if bad := [number for number in numbers if not isinstance(number, Real) or not math.isfinite(number)]:
        raise RunError(f"The reward '{name}' returned {bad[0]!r:.80}, which is not a finite number.")
    return [float(number) for number in numbers]


def _scalar(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_plain(episode: Episode) -> bool:
    """As in TRL, a prompt that is a string has a completion that is one."""
    return isinstance(episode.task.row.get("prompt"), str) and episode.world is None


def _completion(episode: Episode) -> str | list[Message]:
    messages = []
    for turn in episode.standing_turns:
        reply, *answers = deepcopy(turn.messages)
        names = [{"name": call["function"]["name"]} for call in reply.get("tool_calls", ())] or [{}]
        is_last_word = turn is episode.turns[-1] and not names[0] and (turn.cut_off or not turn.observation)
        messages += [reply] if is_last_word else [reply, *map(dict.__or__, answers, names)]
    if _is_plain(episode):
        last = episode.turns[-1].message if episode.turns else {"content": ""}
        thought = f"<think>\n{last['reasoning_content']}\n</think>\n\n" if "reasoning_content" in last else ""
        return f"{thought}{last['content']}"
    return messages or [{"role": "assistant", "content": ""}]
