"""Calls a reward function that was written for TRL or for verl, and checks what any reward returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from numbers import Real
from types import SimpleNamespace
from typing import Any

from localrl.envs.crashes import Crash, users_code
from localrl.errors import InputError, RunError
from localrl.records import Episode, Message, Task, Turn
from localrl.rows.columns import ANSWERS, answer_of

SUPPLIED = (
    *("prompts", "completions", "completion_ids", "environments", "trainer_state", "log_metric", "log_extra"),
    "solution_str",
)
_VERLS = ("data_source", "solution_str", "ground_truth", "extra_info")
_TOOK_TEXT_FOR_A_MESSAGE = ("string indices must be integers", "'str' object has no attribute 'get'")


class TrlFunction:
    """A reward function in TRL's form, `fn(completions, **kwargs)`, or in verl's, which takes `solution_str`."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self._name = name
        parameters = inspect.signature(function).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._is_verls = "solution_str" in self._named
        self._has_read_text = False
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.logged: dict[str, float] = {}
        """What the last call gave to `log_metric`."""

    def require_inputs(self, key: str, tasks: Sequence[Task], settings: Collection[str], has_world: bool) -> None:
        columns = {column for task in tasks for column in task.row}
        given = {*SUPPLIED, *settings, *(column.lower() for column in columns)}
        given |= {"data_source", "extra_info"} if self._is_verls else set()
        given |= set(ANSWERS) if any(answer_of(task.row) is not None for task in tasks) else set()
        given -= set() if has_world else {"environments"}
        for name, parameter in self._named.items():
            if parameter.default is parameter.empty and name not in given and name.lower() not in given:
                have = ", ".join(sorted(columns)) or "none"
                need = "env.name=tools" if name == "environments" else f"a setting or a column of that name ({have})"
                raise InputError(f"{key}: {self._name} takes '{name}', which needs {need}.")

    def __call__(self, episodes: Sequence[Episode], step: int = 0, steps: int = 0, **settings: Any) -> list[Any]:
        """A result for each episode, where None means that the reward does not apply. It raises `Crash`.

        TRL gives text for a text prompt. Its examples make every prompt a list of messages first, and index the
        completions accordingly. So a function that fails by doing that to text is called again, with messages.
        """
        try:
            results = self._call(episodes, step, steps, settings, as_text=True)
        except Crash as crash:
            wants_messages = str(crash.__cause__).startswith(_TOOK_TEXT_FOR_A_MESSAGE)
            if self._has_read_text or self._is_verls or not wants_messages or not any(map(_is_plain, episodes)):
                raise
            return self._call(episodes, step, steps, settings, as_text=False)
        self._has_read_text = True
        return results

    def _call(
        self, episodes: Sequence[Episode], step: int, steps: int, settings: dict[str, Any], as_text: bool
    ) -> list[Any]:
        self.logged = {}
        lists = self._lists(episodes, as_text)
        shared = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: self.logged.update({name: float(value)}),
            "log_extra": lambda name, values: None,
        }

        def call(offered: dict[str, Any]) -> Any:
            unnamed = () if not self.takes_any else _VERLS if self._is_verls else offered
            wanted = {name: value for name, value in offered.items() if name in self._named or name in unnamed}
            return self._function(**wanted | settings)

        def each() -> Iterable[Any]:
            for index in range(len(episodes)):
                result = _awaited(call({name: values[index] for name, values in lists.items()} | shared))
                yield result["score"] if isinstance(result, dict) else result

        return results_of(self._name, each if self._is_verls else lambda: call(lists | shared), len(episodes))

    def _lists(self, episodes: Sequence[Episode], as_text: bool) -> dict[str, list[Any]]:
        """The arguments that have a value for each episode."""
        rows, names = [episode.task.row for episode in episodes], {name.lower(): name for name in self._named}
        columns = dict.fromkeys(name for row in rows for name in row if name != "prompt")
        lists = {names.get(name.lower(), name): [deepcopy(row.get(name)) for row in rows] for name in columns}
        answers = [deepcopy(answer_of(row)) for row in rows]
        if any(answer is not None for answer in answers):
            asked = [names[name] for name in ANSWERS if name in names] + ["ground_truth"] * self._is_verls
            lists = dict.fromkeys(asked, answers) | lists
        if self._is_verls:
            lists.setdefault("data_source", [""] * len(rows))
            lists.setdefault("extra_info", [{} for _ in rows])
            lists["solution_str"] = [_last_reply(episode) for episode in episodes]
        if any(episode.world is not None for episode in episodes):
            lists["environments"] = [episode.world for episode in episodes]
        return lists | {
            "prompts": [_prompt(episode, as_text) for episode in episodes],
            "completions": [_last_reply(e) if as_text and _is_plain(e) else _messages(e) for e in episodes],
            "completion_ids": [[id for t in e.standing_turns if t.tokens for id in t.tokens.reply] for e in episodes],
        }


def results_of(name: str, call: Callable[[], Any], count: int) -> list[Any]:
    """One for each episode, of any kind. It raises `Crash`."""
    with users_code():
        result = _awaited(call())
        values = list(result) if isinstance(result, Iterable) and not isinstance(result, str | dict) else None
    if values is None:
        raise RunError(f"The reward '{name}' must return a list of numbers, and returned {result!r:.80}.")
    if len(values) != count:
        raise RunError(f"The reward '{name}' returned {len(values)} values for {count} episodes.")
    return values


def finite(name: str, value: Any) -> float:
    number = scalar(value)
    if not isinstance(number, Real) or not math.isfinite(number):
        raise RunError(f"The reward '{name}' returned {number!r:.80}, which is not a finite number.")
    return float(number)


def scalar(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _awaited(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:  # A notebook has a loop running already.
        return thread.submit(asyncio.run, result).result()


def _is_a_prompt(episode: Episode) -> bool:
    """Whether it is what TRL would play with no tools."""
    return "prompt" in episode.task.row and episode.world is None


def _is_plain(episode: Episode) -> bool:
    """As in TRL, a prompt that is a string has a completion that is one."""
    return _is_a_prompt(episode) and isinstance(episode.task.row["prompt"], str)


def _prompt(episode: Episode, as_text: bool) -> Any:
    if not _is_a_prompt(episode):
        return episode.prompt
    prompt = deepcopy(episode.task.row["prompt"])
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) and not as_text else prompt


def _last_reply(episode: Episode) -> str:
    return _as_written(episode.turns[-1]) if episode.turns else ""


def _as_written(turn: Turn) -> str:
    """A reply with its thinking in place. An endpoint gives the two apart."""
    if turn.tokens and turn.tokens.text is not None:
        return turn.tokens.text
    content, thought = turn.message["content"], turn.message.get("reasoning_content")
    if not thought:
        return str(content)
    return f"<think>\n{thought}" if turn.cut_off and not content else f"<think>\n{thought}\n</think>\n\n{content}"


def _messages(episode: Episode) -> list[Message]:
    """TRL takes thinking out of a reply only where it has to parse tool calls."""
    is_parsed = not _is_a_prompt(episode) or any("tool_calls" in turn.message for turn in episode.turns)
    messages = []
    for turn in episode.standing_turns:
        reply, *answers = deepcopy(turn.messages)
        reply = reply if is_parsed else {"role": "assistant", "content": _as_written(turn)}
        names = [{"name": call["function"]["name"]} for call in reply.get("tool_calls", ())] or [{}]
        is_last_word = turn is episode.turns[-1] and not names[0] and (turn.cut_off or not turn.observation)
        messages += [reply] if is_last_word else [reply, *map(dict.__or__, answers, names)]
    return messages or [{"role": "assistant", "content": ""}]
