"""The terminal environment's tasks."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from localrl.envs.protocol import EnvFailure, Environment, EnvSession, Expert
from localrl.envs.task_rows import Splits
from localrl.envs.terminal import harbor, tools
from localrl.envs.terminal.function_rows import read_rows
from localrl.envs.terminal.generator import generate
from localrl.envs.terminal.jobs import TerminalTask
from localrl.envs.terminal.sandbox import Sandboxes
from localrl.envs.terminal.session import Attempts, TerminalSession
from localrl.errors import InputError
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action, Episode, Task

_MOST_NAMED = 3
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
        self.max_steps, self.withheld = settings.max_steps, settings.withheld
        self.tools = [tool for tool in tools.TOOLS if tool["function"]["name"] not in settings.withheld]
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
        self._sandboxes = Sandboxes(settings)
        for source, tasks in ((settings.tasks, list(jobs)), (settings.unseen_tasks, list(unseen))):
            if source and settings.check_tasks:
                self._check(tasks[:: max(len(tasks) // settings.check_tasks, 1)][: settings.check_tasks])

    def tasks(self, split: str) -> list[Task]:
        return self._splits[split]

    def start(self, task: Task) -> EnvSession:
        return TerminalSession(self.attempts(task))

    def attempts(self, task: Task) -> Attempts:
        try:
            return Attempts(self._sandboxes, self._settings, self._jobs[task])
        except (OSError, ValueError) as error:
            raise EnvFailure(f"{task.id} cannot be read: {error}") from None

    def expert(self, episode: Episode, rng: Random) -> Expert:
        """It replays the task's solution, with a harness call now and then, so that the model has seen them."""
        moves = self._jobs[episode.task].contents().moves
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
        if harbor.task_folders(Path(source)):
            return harbor.read_folders(Path(source), key, self._settings.disk_mb * 2**20)
        return read_rows(source, key)

    def _check(self, tasks: list[Task]) -> None:
        """A task that cannot pass here, or cannot fail, would waste each group that plays it."""
        with ThreadPoolExecutor(2) as threads:
            problems = [
                f"\n  {task.id}: {why}" for task, why in zip(tasks, threads.map(self._fault, tasks), strict=True) if why
            ]
        if problems:
            raise InputError(
                f"{len(problems)} of the {len(tasks)} tasks that were tried do not work in the sandbox, which has no "
                f"network and only this machine's programs.{''.join(problems[:_MOST_NAMED])}\n"
                "Mend or remove them, or go on with env.check_tasks=0."
            )

    def _fault(self, task: Task) -> str:
        try:
            attempts = self.attempts(task)
            if attempts.grade({"files": {}, "leads": {}, "removed": []}).won:
                return "its tests pass before any work is done."
            if attempts.solution and not (verdict := attempts.grade(attempts.solution)).won:
                return f"its own solution does not pass. {verdict.reason}"
        except EnvFailure as failure:
            return str(failure)
        return ""
