"""The environment of the user's own agent: its tasks, and the grading of what it returns."""

import json
import math
import re
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

from localrl import console
from localrl.chat.tool_calls import assistant_message
from localrl.envs.agent.endpoint import Endpoint
from localrl.envs.agent.program import Command, Exit, Function, Program
from localrl.envs.agent.session import AgentSession
from localrl.envs.own.answer_key import AnswerKey
from localrl.envs.own.answers import answers_match, final_answer
from localrl.envs.own.grading import Grader, Grading, by_function
from localrl.envs.own.logs import question_in
from localrl.envs.own.prompting import TaskRows, messages_of, prompted_task
from localrl.envs.protocol import Environment, EnvSession, Verdict
from localrl.envs.task_rows import Splits
from localrl.errors import InputError
from localrl.files import fingerprint
from localrl.recipe.environments import OwnAgentSettings
from localrl.records import Action, Episode, Task, Turn
from localrl.rows.columns import ANSWERS, answer_of
from localrl.rows.row import Row, lowered

_UNGRADED = (
    "The agent's result, {result!r:.80}, is no score, and nothing grades an answer. Have it give a number, "
    "or give the tasks an `answer` column, or set env.grader or env.verdict."
)
_NAMED_SCORE = re.compile(r"score\W*?(-?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?)", re.IGNORECASE)
_READ_AS_SCORE = (
    "The agent's last line, {line}, is read as a score, since the model did not write it. "
    'To leave no doubt, print {{"score": ...}} or {{"answer": ...}}.'
)
_TWO_WAYS = 'Return an answer as text, as in str(answer), and a score as {"score": ...}.'


class AgentEnv(Environment):
    """The environment of `env.name=agent`. The agent writes the prompts and runs the tools, so this has neither."""

    tools = ()
    final_answer = True
    several_calls = True

    def __init__(self, settings: OwnAgentSettings, rubric: Grader | None = None) -> None:
        rows = TaskRows(settings, runs_tools=True, as_prompt=False)
        tasks, unseen = rows.tasks(_task)
        self.max_steps, self._timeout, self.read_only = settings.max_steps, settings.timeout, settings.read_only
        self._splits = Splits(tasks, unseen, settings)
        self._grading = Grading(settings.verdict or "The agent", settings.pass_score)
        self._grader, self._ungradable = rubric, ""
        self._has_own_scale = not 0 <= settings.pass_score <= 1
        if settings.file and settings.verdict:
            self._grader = by_function(settings.file, settings.verdict, tasks, has_world=False)
        elif not rubric:
            try:
                self._grader = key.grade if (key := AnswerKey(rows)) else None
            except InputError as error:  # An agent that gives its own score needs no answers.
                self._ungradable = f'{error}\nA command that scores itself can print {{"score": ...}}.'
        self._program: Program = (
            Command(settings.command) if settings.command else Function(str(settings.file), settings.function)
        )
        self._lock = threading.Lock()
        self._endpoint: Endpoint | None = None
        self._sessions: WeakSet[AgentSession] = WeakSet()
        self._mentioned: set[str] = set()

    def tasks(self, split: str) -> list[Task]:
        return self._splits[split]

    def start(self, task: Task) -> EnvSession:
        with self._lock:
            self._endpoint = self._endpoint or Endpoint()
            session = AgentSession(task, _opening(task), self._program, self._endpoint, self._timeout, self._verdict)
            self._sessions.add(session)
        return session

    def warn_once(self, topic: str, text: str) -> None:
        with self._lock:
            if topic not in self._mentioned:
                self._mentioned.add(topic)
                console.warn(text)

    def close(self) -> None:
        with self._lock:
            sessions, endpoint, self._endpoint = list(self._sessions), self._endpoint, None
        for session in sessions:
            session.close()
        self._program.close()
        if endpoint:
            endpoint.close()
        self._grading.show_a_loss()

    def _verdict(self, episode: Episode, exit: Exit | None) -> Verdict:
        if episode.ending != "lost" or exit is None:
            return self._grading.unfinished(episode)
        result = (self._read_line if exit.is_printed else self._read_returned)(exit.result, episode)
        if isinstance(result, float) or (result is None and not self._grader):
            return self._grading.verdict(episode, lambda _: (result, ""))
        if not isinstance(result, str | None):
            raise InputError(f"env.function must return a score or the answer as text, and returned {result[0]}.")
        if not (grader := self._grader):
            raise InputError(self._ungradable or _UNGRADED.format(result=result))
        episode.answer = result or ""
        return self._grading.verdict(episode, lambda episode: grader(_as_one_reply(episode)))

    def _read_returned(self, value: Any, episode: Episode) -> Any:
        """A number is a score. But where answers are graded, it may be an answer that the function has parsed."""
        if isinstance(value, dict):
            return self._read_line(json.dumps(value), episode)
        if isinstance(value, bool):
            return float(value)
        if not isinstance(value, float) or not math.isfinite(value) or self._has_own_scale:
            return value
        text = repr(value).removesuffix(".0")
        if (self._grader or self._ungradable) and not 0 <= value <= 1:
            raise InputError(
                f"env.function returned {text}, which may be its answer or its score, as these tasks have answers "
                f"or a grader. {_TWO_WAYS}"
            )
        if self._grader and _is_the_models_answer(text, episode):
            notice = f"env.function returned {text}, which is graded as the answer, since the model gave it."
            self.warn_once("answer", f"{notice} {_TWO_WAYS}")
            return text
        return value

    def _read_line(self, line: str, episode: Episode) -> float | str:
        """A bare number could be either. Where answers are graded it is one, unless only the program can have meant it.

        So the model can never name its own score.
        """
        value: Any = line
        with suppress(ValueError, RecursionError):
            value = json.loads(line)
        if isinstance(value, dict) and value.keys() == {"answer"}:
            return value["answer"] if isinstance(value["answer"], str) else json.dumps(value["answer"])
        score = value["score"] if isinstance(value, dict) and value.keys() == {"score"} else value
        if not isinstance(score, int | float):
            return value if isinstance(value, str) else line
        if not self._grader and not self._ungradable:
            return float(score)
        if _model_wrote(line, score, isinstance(value, dict), episode):
            return line
        if not isinstance(value, dict):
            if isinstance(score, bool) or not 0 <= score <= 1:
                return line
            self.warn_once("score", _READ_AS_SCORE.format(line=line))
        return float(score)


def _model_wrote(line: str, score: float, is_named: bool, episode: Episode) -> bool:
    """As it is, or a named score in any spelling, since a program may parse a reply and print what it read."""
    said = [turn.message["content"] for turn in episode.turns]
    calls = [call for turn in episode.turns for call in turn.tool_calls]
    text = "\n".join([*said, *(f"{name}: {value}" for call in calls for name, value in call.arguments.items())])
    numbers = _NAMED_SCORE.findall(text) if is_named else []
    return score in map(float, numbers) or bool(re.search(rf"(?<![\w.]){re.escape(line)}(?!\w|\.\d)", text))


def _is_the_models_answer(number: str, episode: Episode) -> bool:
    """Only where a number is asked for, so a true score of "it is right" or "it is wrong" comes out the same."""
    reference = answer_of(episode.task.row)
    reference = reference[0] if isinstance(reference, list) and reference else reference
    try:
        float(0 if reference is None else final_answer(str(reference)).replace(",", ""))
    except ValueError:
        return False
    return answers_match(episode.turns[-1].message["content"], number)


def _task(row: Row) -> Task:
    """The agent gets the row as it is."""
    fields = lowered(row.value)
    kind = str(fields.get("kind") or "").strip() or "task"
    return Task(f"row-{fingerprint(json.dumps(fields, sort_keys=True))}", kind, row=row.value)


def _opening(task: Task) -> str:
    """The task in words, for graders and the report. The model sees only what the agent sends."""
    fields = lowered(task.row)
    with suppress(ValueError):
        if question := question_in(fields.get("messages")):
            return question
        prompted = prompted_task(Row(Path(), 0, task.row), needs_prompt=True)
        return str(messages_of(prompted.row["prompt"])[-1]["content"])
    return json.dumps({name: value for name, value in fields.items() if name not in ANSWERS}, ensure_ascii=False)


def _as_one_reply(episode: Episode) -> Episode:
    """With the agent's answer as the last reply to a prompt, which is where graders look for one."""
    answer = episode.answer or ""
    last = Turn(assistant_message(answer), Action.final(answer), "")
    task = replace(episode.task, row={"prompt": episode.opening} | episode.task.row)
    return replace(episode, task=task, turns=[*(turn for turn in episode.turns if turn.observation), last])
