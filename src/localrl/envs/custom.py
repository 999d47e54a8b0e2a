"""A user's subclass of `Environment`, checked before the model loads and guarded while it runs."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random

from localrl import console
from localrl.envs import protocol
from localrl.envs.crashes import Crash, users_code
from localrl.envs.protocol import COMMAND_TOOLS, EnvFailure, Environment, EnvSession, Expert, StepResult, Verdict
from localrl.envs.task_rows import Splits
from localrl.envs.trl_form import finite
from localrl.errors import InputError, RunError
from localrl.recipe.environments import CustomSettings
from localrl.recipe.importing import import_callable, import_file
from localrl.records import Action, Episode, Task

_COPIED = (
    "instructions tools withheld final_answer several_calls read_only has_verdict is_instant has_world reversible rate "
    "perceive"
)


class CustomEnv(Environment):
    """Wraps the user's environment, and keeps its training, validation and held-out tasks apart."""

    def __init__(self, settings: CustomSettings, as_text: bool) -> None:
        module = import_file(Path(settings.file), "env.file")
        factory = import_callable(module, settings.factory, "env.factory", "class")
        self._name, self.max_steps, self._has_warned = settings.factory, settings.max_steps, False
        with self._checking("()"):
            self._env: Environment = factory()
        if not isinstance(self._env, Environment):
            raise InputError(f"env.factory: {self._name} must be a subclass of localrl.Environment.")
        try:
            for name in _COPIED.split():
                setattr(self, name, getattr(self._env, name))
            self._check_attributes(as_text)
            self._splits = self._split(settings)
            first = next(task for split in ("train", "validation", "seen", "unseen") for task in self.tasks(split))
            with self._checking(".start"), closing(self._start(first)):
                pass
        except BaseException:
            self.close()
            raise

    @property
    def has_expert(self) -> bool:
        return self._env.has_expert

    def tasks(self, split: str) -> list[Task]:
        return self._splits[split]

    def start(self, task: Task) -> EnvSession:
        try:
            with users_code():
                return _GuardedSession(self._start(task), self)
        except Crash as crash:
            raise EnvFailure(f"{self._name}.start raised {crash}") from None

    def expert(self, episode: Episode, rng: Random) -> Expert:
        return self._env.expert(episode, rng)

    def close(self) -> None:
        self._env.close()

    def warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            console.warn(message)

    def _start(self, task: Task) -> EnvSession:
        session = self._env.start(task)
        if not isinstance(session, EnvSession):
            raise TypeError(f"it must return a localrl.EnvSession, not {session!r:.80}")
        if not isinstance(opening := getattr(session, "opening", None), str) or not opening.strip():
            session.close()
            raise TypeError("the session needs an `opening`: text that states the task")
        return session

    def _check_attributes(self, as_text: bool) -> None:
        if (own := getattr(self._env, "max_steps", self.max_steps)) != self.max_steps:
            raise InputError(f"{self._name}.max_steps is {own}, but the recipe decides that. Set env.max_steps={own}.")
        if not isinstance(self.instructions, str):
            raise InputError(f"env.factory: {self._name}.instructions must be text.")
        if as_text and self.final_answer and self.tools:
            raise InputError(f"{self._name} has tools and a final answer. Set agent.actions=tools, or `tools = ()`.")
        if not self.final_answer and not self.tools:
            raise InputError(f"{self._name} has no tools, so no reply could be valid. Set `final_answer = True`.")
        for tool in (tool for tool in self.tools if tool not in COMMAND_TOOLS):
            match tool:
                case {"function": {"name": str(), "parameters": {"properties": dict(), "required": _}}}:
                    protocol.require_callable(tool, as_text)
                case _:
                    raise InputError(
                        f"{self._name}.tools must be OpenAI function schemas whose parameters have `properties` and "
                        f"`required`, unlike {tool!r:.200}."
                    )

    def _split(self, settings: CustomSettings) -> Splits:
        train, seen, unseen = map(self._read_tasks, ("train", "seen", "unseen"))
        first: dict[str, Task] = {}
        for task in (*train, *seen, *unseen):
            if (same := first.setdefault(task.id, task)) != task or same.row != task.row:
                raise InputError(f"env.factory: {self._name}.tasks gives two different tasks the id '{task.id}'.")
        if not first:
            raise InputError(f"env.factory: {self._name}.tasks gives no tasks.")
        if set(train) == set(seen) == set(unseen) or not (seen or unseen):
            return Splits(train, [], settings)
        if leaked := sorted(task.id for task in set(train) & {*seen, *unseen}):
            raise InputError(
                f"env.factory: {self._name}.tasks holds out {len(leaked)} tasks that it also trains on, such as "
                f"'{leaked[0]}'. Keep the splits apart, or return one list for all of them and localrl divides it."
            )
        return Splits(train + seen, unseen, settings, held_out={task.id for task in seen})

    def _read_tasks(self, split: str) -> list[Task]:
        with self._checking(f".tasks({split!r})"):
            tasks = list(self._env.tasks(split))
            for task in tasks:
                if not isinstance(task, Task) or not isinstance(task.id, str) or not isinstance(task.kind, str):
                    raise TypeError(f"each must be a localrl.Task whose id and kind are text, unlike {task!r:.80}")
                json.dumps(task.row)  # Episodes are saved with their tasks.
        return tasks

    @contextmanager
    def _checking(self, call: str) -> Iterator[None]:
        try:
            with users_code():
                yield
        except (Crash, EnvFailure) as error:
            raise InputError(f"env.factory: {self._name}{call} failed with {error}") from None


class _GuardedSession(EnvSession):
    """A crash is the model's loss and no `EnvFailure`, or a reply that causes one would escape being scored."""

    def __init__(self, session: EnvSession, env: CustomEnv) -> None:
        self.opening, self.history, self.world = session.opening, session.history, session.world
        self._session, self._env = session, env

    def step(self, action: Action) -> StepResult:
        try:
            with users_code():
                result = self._session.step(action)
        except Crash as crash:
            self._env.warn_once(f"An action that crashes `step` counts as invalid. {action.text!r:.80} raised {crash}")
            return StepResult(f"{type(crash.__cause__).__name__}: {crash.__cause__}", valid=False)
        if not isinstance(result, StepResult) or not isinstance(result.observation, str):
            raise RunError(
                f"{type(self._session).__name__}.step must return a localrl.StepResult with text, not {result!r:.80}."
            )
        won = bool(result.won)  # A win ends the episode, and NumPy's booleans could not be saved.
        return StepResult(result.observation, bool(result.valid), bool(result.done) or won, won, result.flag)

    def finish(self, episode: Episode) -> Verdict | None:
        try:
            with users_code():
                verdict = self._session.finish(episode)
        except Crash as crash:
            self._env.warn_once(f"An episode that crashes `finish` counts as lost. It raised {crash}")
            episode.ungraded = "crashed"
            return Verdict(False, 0.0, f"finish raised {crash}")
        if verdict is None:
            return None
        if not isinstance(verdict, Verdict):
            raise RunError(
                f"{type(self._session).__name__}.finish must return a localrl.Verdict or None, not {verdict!r:.80}."
            )
        return Verdict(bool(verdict.won), finite("finish", verdict.score), verdict.reason, bool(verdict.flagged))

    def close(self) -> None:
        self._session.close()
