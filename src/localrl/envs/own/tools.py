"""The user's own class, as TRL's `environment_factory` takes it: `reset`, and public methods that are the tools.

A file of plain functions stands in for a class, as each episode has its own copy of it.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from localrl.envs.crashes import Crash, described
from localrl.envs.own.answer_key import AnswerKey, form_to_tell, told
from localrl.envs.own.call_cache import CallCache
from localrl.envs.own.grading import Grader, Grading, by_function
from localrl.envs.own.instance import UserInstance
from localrl.envs.own.prompting import TaskRows, asked_task, messages_of, prompted_task
from localrl.envs.own.remote import IMPORTED, ForkServer
from localrl.envs.protocol import (
    EnvFailure,
    Environment,
    EnvSession,
    Expert,
    StepResult,
    Verdict,
    require_callable,
    require_tools,
)
from localrl.envs.task_rows import Splits
from localrl.errors import InputError, RunError, suggest
from localrl.recipe.environments import ToolsSettings
from localrl.recipe.importing import import_callable, import_file
from localrl.records import Action, Episode, Task, Tool, derive_seed
from localrl.rows.columns import QUESTIONS
from localrl.rows.row import lowered

_USUAL_CLASS = "Environment"
_TASKS_TRIED = 3
_INSTANCE = IMPORTED + 1
_MEANT_TO_BE_SHOWN = ("instruction", "question")
"""A `query`, a `problem` or an `input` may be the class's secret."""


class ToolsEnv(Environment):
    """The environment of `env.name=tools`: each episode has an instance of the user's class, in its own process."""

    has_world = True

    def __init__(self, settings: ToolsSettings, as_text: bool, rubric: Grader | None = None) -> None:
        module = import_file(Path(settings.file), "env.file")
        self._is_plain = is_plain = settings.factory == _USUAL_CLASS and not hasattr(module, _USUAL_CLASS)
        if not is_plain or not (settings.tasks or hasattr(module, "reset")):
            import_callable(module, settings.factory, "env.factory", "class")
        self.read_only, self._cache = settings.read_only, CallCache(settings.read_only)
        self._expert = import_callable(module, settings.expert, "env.expert") if settings.expert else None
        self._settings, self._grader = settings, rubric
        self.several_calls = not settings.legacy_prompts
        self.max_steps, self.final_answer = settings.max_steps, not as_text
        rows = TaskRows(settings, runs_tools=True)
        tasks, unseen = rows.tasks(partial(prompted_task, needs_prompt=False))
        tasks = tasks or [Task(str(seed), settings.factory) for seed in range(settings.seeds)]
        factory = "" if is_plain else settings.factory
        self._grading = Grading(settings.verdict or f"{factory}.get_reward".lstrip("."), settings.pass_score)
        self._server = ForkServer(settings.file, module.__name__, factory, settings.timeout)
        try:
            tried = tasks[:_TASKS_TRIED]
            with suppress(ValueError):
                tried = [asked_task(row) for row in rows["env.tasks"][:_TASKS_TRIED]] or tried
            description, needs_question = self._describe(tried)
            if needs_question and "prompt" not in tasks[0].row:
                tasks, unseen = rows.tasks(asked_task)
            self._splits = Splits(tasks, unseen, settings)
            self._configure(description, tasks + unseen, rows, as_text)
        except BaseException:
            self.close()
            raise

    def tasks(self, split: str) -> list[Task]:
        return self._splits[split]

    def start(self, task: Task) -> EnvSession:
        session: EnvSession = self._open(task)
        session.history = told(session.history, self._form)
        return session

    def expert(self, episode: Episode, rng: Random) -> Expert:
        assert self._expert
        answer = None
        try:
            moves = self._expert(episode.opening)
            while not isinstance(move := moves.send(answer), str):
                name, arguments = move
                answer = yield Action(name, dict(arguments))
        except StopIteration as end:
            move = end.value
        except Exception as error:
            raise RunError(f"env.expert must yield (tool, arguments), and raised {described(error)}") from error
        if self.final_answer:
            yield Action.final("Done." if move is None else str(move))

    def close(self) -> None:
        self._server.close()
        self._grading.show_a_loss()

    def _open(self, task: Task) -> "_Session":
        return _Session(self._server, task, self._verdict, self._cache, as_json=not self._settings.legacy_prompts)

    def _describe(self, tasks: list[Task]) -> tuple[dict[str, Any], bool]:
        """The class, and whether it leaves the question to the rows.

        One task may be at fault. Several that fail mean that the class is.
        """
        settings = self._settings
        not_offered = [*settings.withheld, *filter(None, [settings.verdict, settings.expert] * self._is_plain)]
        for task in tasks:
            try:
                session = self._open(task)
            except EnvFailure as failure:
                problem = str(failure)
                continue
            with closing(session):
                try:
                    return session.describe(not_offered), _needs_question(task, session.observation)
                except EnvFailure as failure:
                    problem = str(failure)
                except Exception as error:
                    problem = f"a tool needs type hints, and a docstring with `Args:`. {error}"
                    break
        raise InputError(f"env.factory: {problem}")

    def _configure(self, description: dict[str, Any], tasks: list[Task], rows: TaskRows, as_text: bool) -> None:
        settings = self._settings
        self.instructions = description["instructions"]
        self.tools = [_checked(schema, as_text) for schema in description["tools"]]
        if not self.tools and self._is_plain:
            raise InputError(f"env.file: {settings.file} has no class named '{_USUAL_CLASS}', and no public function.")
        if not self.tools:
            raise InputError(f"env.factory: {settings.factory} has no public method but reset, so it has no tools.")
        if unknown := [name for name in settings.withheld if name not in description["hidden"]]:
            names = [tool["function"]["name"] for tool in self.tools]
            raise InputError(f"env.withheld: there is no method '{unknown[0]}'. {suggest(unknown[0], names)}")
        require_tools("env.read_only", settings.read_only, self.tools)
        self.withheld = {name for name in description["hidden"] if name != "reset"}
        self._scores_itself = description["scores"]
        self._form = ""
        if settings.verdict:
            self._grader = by_function(settings.file, settings.verdict, tasks, has_world=True)
        elif not self._grader and not self._scores_itself and settings.tasks and (key := AnswerKey(rows)):
            self._grader = key.grade
            self._form = form_to_tell(settings.answer_form, self.instructions, tasks)
            self.instructions = f"{self.instructions}\n{self._form}".strip()
        self.has_verdict = bool(self._scores_itself or self._grader)

    def _verdict(self, episode: Episode, instance: Any) -> Verdict | None:
        if not self.has_verdict:
            return None
        return self._grading.verdict(episode, self._grader or (lambda episode: (instance.score(), "")))


class _Session(EnvSession):
    def __init__(
        self,
        server: ForkServer,
        task: Task,
        verdict: Callable[[Episode, Any], Verdict | None],
        cache: CallCache,
        as_json: bool,
    ) -> None:
        seed = int(task.id) if task.id.isdigit() else derive_seed(task.id) % 2**32
        row = {"prompt": messages_of("")} | task.row
        self._verdict = verdict
        self._cache = cache.for_episode(task, "")
        self._process = server.fork()
        try:
            self.instance = self._process.apply(UserInstance, IMPORTED, seed, as_json, keep=True)
            observation = self.instance.reset({"seed": seed} | row)
            self.world = self._process.apply(getattr, _INSTANCE, "world", keep=True)
        except EnvFailure:
            self.close()
            raise
        except Exception as error:
            self.close()
            cause = error if isinstance(error, Crash) else f"{type(error).__name__}: {error}"
            raise EnvFailure(f"making it and calling reset raised {cause}") from None
        *self.history, last = messages_of(row["prompt"])
        self.observation = observation if isinstance(observation, str) else ""
        self.opening = last["content"] + self.observation
        self._cache = cache.for_episode(task, self.opening)
        if not self.opening.strip() or not isinstance(observation, str | None):
            self.close()
            raise EnvFailure(
                f"reset must return the task as text, unless its row has a prompt. It gave {observation!r:.200}."
            )

    def describe(self, withheld: list[str]) -> dict[str, Any]:
        self._process.allow_imports()
        return dict(self.instance.describe(withheld))

    def step(self, action: Action) -> StepResult:
        return self._cache.step(action, lambda call: StepResult(*self.instance.use(call.name, call.arguments)))

    def finish(self, episode: Episode) -> Verdict | None:
        return self._verdict(episode, self.instance)

    def close(self) -> None:
        self._cache.close()
        self._process.close()


def _checked(schema: Tool, as_text: bool) -> Tool:
    schema["function"]["parameters"].setdefault("required", [])
    schema["function"].pop("return", None)
    require_callable(schema, as_text)
    return schema


def _needs_question(task: Task, observation: str) -> bool:
    """A class whose `reset` words the task from the row would have it asked twice."""
    fields = {name: value for name, value in lowered(task.row).items() if name != "prompt"}
    if not (name := next((name for name in QUESTIONS if name in fields), None)):
        return False
    is_worded = str(fields[name]).strip().casefold() in observation.casefold()
    return not observation.strip() or (name in _MEANT_TO_BE_SHOWN and not is_worded)
