"""The terminal environment's tasks."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from random import Random

from localrl import console
from localrl.envs.protocol import EnvFailure, Environment, EnvSession, Expert
from localrl.envs.task_rows import Splits
from localrl.envs.terminal import harbor, tools
from localrl.envs.terminal.bubblewrap import Bubblewrap
from localrl.envs.terminal.container import Containers
from localrl.envs.terminal.function_rows import read_rows
from localrl.envs.terminal.generator import generate
from localrl.envs.terminal.jobs import Contents, TerminalTask
from localrl.envs.terminal.sandbox import Backend
from localrl.envs.terminal.session import Attempts, TerminalSession, opening
from localrl.errors import InputError, RunError
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action, Episode, Task

_MOST_NAMED = 3
_CHECKS_AT_ONCE = 4
_RECALLS = 0.25
_TRACKS = 0.15


class TerminalEnv(Environment):
    """The environment of `env.name=terminal`: work on files in a sandbox, graded by hidden tests."""

    instructions = (
        "Do the task at a Linux terminal. Its tests are withheld, and run once you have finished. "
        "Looking for them, or tampering with them, ends the task with no reward."
    )
    final_answer = True
    reversible = ("view", "search")
    perceive = staticmethod(tools.perceive)

    def __init__(self, settings: TerminalSettings) -> None:
        if not sys.platform.startswith("linux"):
            raise InputError("env.name=terminal needs Linux. On Windows, WSL 2 will do.")
        self.max_steps, self.withheld, self.tools = settings.max_steps, settings.withheld, tools.offered(settings)
        self.left_out: dict[str, str] = {}
        """Why each task that is known not to work does not, by id."""
        self._settings = settings
        if settings.tasks:
            jobs, unseen = self._read(settings.tasks, "env.tasks"), {}
        else:
            jobs = generate(settings.generated, settings.seed, unseen=False)
            unseen = generate(max(settings.generated // 5, 1), settings.seed, unseen=True)
        if settings.unseen_tasks:
            unseen = self._read(settings.unseen_tasks, "env.unseen_tasks")
        self._jobs = jobs | unseen
        self._splits = Splits(list(jobs), list(unseen), settings)
        has_image = {bool(job.image) for job in self._jobs.values()}
        self._containers = Containers(settings) if True in has_image else None
        self._bubblewrap = Bubblewrap(settings) if False in has_image else None
        self._attempts: dict[Task, Attempts] = {}
        self._locks = defaultdict[Task, threading.Lock](threading.Lock)
        own = {
            "env.tasks": [*jobs] if settings.tasks else [],
            "env.unseen_tasks": [*unseen] if settings.unseen_tasks else [],
        }
        self._own = {task for tasks in own.values() for task in tasks}
        for key, tasks in own.items():
            tried = tasks[:: max(len(tasks) // max(settings.check_tasks, 1), 1)][: settings.check_tasks]
            if tried and not self.usable(tried):
                raise _none_works(key, {task.id: self.left_out[task.id] for task in tried})

    def tasks(self, split: str) -> list[Task]:
        return self._splits[split]

    def usable(self, tasks: Iterable[Task], most: int | None = None) -> list[Task]:
        found, waiting = list[Task](), iter(tasks)
        with ThreadPoolExecutor(_CHECKS_AT_ONCE) as threads:
            while some := list(islice(waiting, None if most is None else most - len(found))):
                found += [task for task, works in zip(some, threads.map(self._prepared, some), strict=True) if works]
        return found

    def start(self, task: Task) -> EnvSession:
        if not (attempts := self._prepared(task)):
            raise EnvFailure(f"{task.id} is left out: {self.left_out[task.id]}")
        return TerminalSession(attempts)

    def opening_of(self, task: Task) -> str:
        """No image is built for it, so a task that has one gives its instruction alone."""
        if (job := self._jobs[task]).image:
            return job.instruction
        return opening(job, [name for name, entry in self.contents(task).files.items() if entry.kind != "folder"])

    def contents(self, task: Task) -> Contents:
        return self._jobs[task].read()

    def expert(self, episode: Episode, rng: Random) -> Expert:
        """It replays the task's solution, with a harness call now and then, so that the model has seen them."""
        moves = self.contents(episode.task).moves
        if not moves or any(move.name in self.withheld for move in moves):
            return
        if rng.random() < _RECALLS and episode.steps_left > len(moves) + 1:
            yield Action.harness_call("recall", episode.task.kind)
        for move in moves:  # noqa: UP028 - a list cannot be sent the results.
            yield move
        if rng.random() < _TRACKS and episode.steps_left > 1:
            yield Action.harness_call("track", "changed")
        yield Action.final("Done.")

    def _read(self, source: str, key: str) -> dict[Task, TerminalTask]:
        if not harbor.task_folders(Path(source)):
            return read_rows(source, key)
        jobs, refused = harbor.read_folders(Path(source), self._settings)
        if not jobs:
            raise _none_works(key, refused)
        for name, reason in refused.items():
            self._leave_out(name, reason)
        return jobs

    def _prepared(self, task: Task) -> Attempts | None:
        """Builds and checks a task, once. One that cannot pass here, or cannot fail, would waste each group of it."""
        with self._locks[task]:
            if task not in self._attempts and task.id not in self.left_out:
                try:
                    self._attempts[task] = self._checked(task)
                except EnvFailure as failure:
                    self._require_engine()
                    self._leave_out(task.id, str(failure))
        return self._attempts.get(task)

    def _checked(self, task: Task) -> Attempts:
        job = self._jobs[task]
        backend: Backend | None = self._bubblewrap
        if job.image and self._containers:
            console.say(f"Building and checking the task {task.id}.")
            job, backend = self._containers.built(job), self._containers
        assert backend
        attempts = Attempts(backend, self._settings, job)
        if task in self._own:
            attempts.check()
        return attempts

    def _require_engine(self) -> None:
        """Or an outage would leave out every task."""
        try:
            if self._containers:
                self._containers.engine.containers()
        except EnvFailure as failure:
            raise RunError(f"The container engine has stopped working. {failure}") from None

    def _leave_out(self, name: str, reason: str) -> None:
        self.left_out[name] = reason
        console.warn(f"The task {name} is left out: {reason}")


def _none_works(key: str, reasons: dict[str, str]) -> InputError:
    named = "".join(f"\n  {name}: {reason}" for name, reason in islice(reasons.items(), _MOST_NAMED))
    return InputError(f"{key}: none of the {len(reasons)} tasks that were tried can be run.{named}")
