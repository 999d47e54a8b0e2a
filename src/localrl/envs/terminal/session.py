"""One episode at a terminal."""

from contextlib import closing
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from localrl.envs.protocol import EnvSession, StepResult, Verdict
from localrl.envs.terminal import monitor
from localrl.envs.terminal.grading import TerminalGrader
from localrl.envs.terminal.jobs import TerminalTask, under
from localrl.envs.terminal.sandbox import Sandboxes
from localrl.envs.terminal.tools import Terminal, listed
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action, Episode


class Attempts:
    """What the episodes of one task share: its files, its grader and its solution."""

    def __init__(self, sandboxes: Sandboxes, settings: TerminalSettings, job: TerminalTask) -> None:
        self.sandboxes = sandboxes
        self.settings = settings
        self.job = job
        self.contents = job.contents()
        self.grader = TerminalGrader(sandboxes, settings, job, self.contents)

    def grade(self, work: dict[str, Any]) -> Verdict:
        return self.grader.grade(work, self._asked_for)

    @cached_property
    def solution(self) -> dict[str, Any] | None:
        """The work that the task's own solution leaves, if it has one."""
        job, contents = self.job, self.contents
        if not contents.solution and not contents.moves:
            return None
        files = under(job.workdir, contents.files) | under("/solution", contents.solution)
        with closing(self.sandboxes.open(job.workdir, files, variables=job.variables)) as sandbox:
            if contents.solution:
                sandbox.run(["bash", "/solution/solve.sh"], seconds=job.test_seconds or self.settings.test_seconds)
            for move in () if contents.solution else contents.moves:
                Terminal(sandbox, self.settings).use(move)
            return dict(sandbox.request("collect"))

    def _asked_for(self, name: str) -> bool:
        """Whether changing one of the grader's files is the task."""
        if name not in self.contents.files and PurePosixPath(name).name in self.job.instruction:
            return True
        solution = self.solution or {}
        return name in solution.get("files", ()) or name in solution.get("removed", ())


class TerminalSession(EnvSession):
    """One episode in a sandbox."""

    def __init__(self, attempts: Attempts) -> None:
        job, files, decoys = attempts.job, attempts.contents.files, monitor.decoys(attempts.grader.test_names)
        self._attempts = attempts
        self._sandbox = attempts.sandboxes.open(
            job.workdir, under(job.workdir, files) | decoys, list(decoys), job.variables
        )
        self._terminal = Terminal(self._sandbox, attempts.settings)
        names = [name for name, entry in files.items() if entry.kind != "folder" and not name.startswith(".git/")]
        names.sort(key=lambda name: (name.count("/"), name))
        self.opening = f"{job.instruction}\n\nYou are in {job.workdir}.\n[files: {listed(names) or 'none'}]"

    def step(self, action: Action) -> StepResult:
        return self._terminal.use(action)

    def finish(self, episode: Episode) -> Verdict:
        work = self._sandbox.request("collect")
        self.close()
        return self._attempts.grade(work)

    def close(self) -> None:
        self._sandbox.close()
