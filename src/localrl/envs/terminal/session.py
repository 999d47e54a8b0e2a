"""The check of a task, and one episode of it at a terminal."""

import time
from contextlib import closing
from dataclasses import replace

from localrl.envs.protocol import EnvFailure, EnvSession, StepResult, Verdict
from localrl.envs.terminal import monitor
from localrl.envs.terminal.grading import TerminalGrader
from localrl.envs.terminal.handover import Handover
from localrl.envs.terminal.jobs import Contents, TerminalTask, under
from localrl.envs.terminal.sandbox import Backend, Sandbox, Work
from localrl.envs.terminal.tools import Terminal, listed
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action, Episode

_SAID = 300


class Attempts:
    """What the episodes of one task share: its back end, and the rules by which their work reaches the tests."""

    def __init__(self, backend: Backend, settings: TerminalSettings, job: TerminalTask) -> None:
        self.settings = settings
        self.job = job
        self.handover = Handover(job.instruction, job.agent.workdir)
        self._backend = backend

    def open(self, contents: Contents) -> Sandbox:
        decoys = monitor.decoys(contents.test_names)
        return self._backend.open(self.job.agent, under(self.job.agent.workdir, contents.files) | decoys, list(decoys))

    def grade(self, contents: Contents, work: Work) -> Verdict:
        """If the tests cannot be run on this work, and can on none, the agent broke them."""
        grader = TerminalGrader(self._backend, self.settings, self.job, contents)
        try:
            return grader.grade(work, self.handover)
        except EnvFailure:
            grader.grade(Work(), self.handover)
        try:
            return grader.grade(work, self.handover)
        except EnvFailure as failure:
            return Verdict(False, 0.0, f"Its files cannot be given to the tests. {str(failure)[:_SAID]}")

    def check(self) -> None:
        """Raises EnvFailure for a task that cannot fail, or cannot pass. Finds out how much the tests need."""
        job, contents = self.job, self.job.read()
        grader = TerminalGrader(self._backend, self.settings, job, contents)
        if grader.grade(Work(), self.handover).won:
            raise EnvFailure("Its tests pass before any work is done.")
        offline = " It asks for a network, which env.allow_network would give it." if job.lacks_network else ""
        if not contents.solution and not contents.moves:
            if offline:
                raise EnvFailure(f"It has no solution to show that it can be done offline.{offline}")
            self.open(contents).close()
            self.handover = replace(self.handover, plain=False)
            return
        spec = replace(job.agent, variables=job.agent.variables | job.solution_variables)
        files = under(spec.workdir, contents.files) | under("/solution", contents.solution)
        with closing(self._backend.open(spec, files)) as sandbox:
            said = self._solve(sandbox, contents)
            for plain in (True, False):
                work = sandbox.collect(everywhere=not plain)
                handover = replace(self.handover, plain=plain, solution={*work.files, *work.removed})
                if (verdict := grader.grade(work, handover)).won:
                    self.handover = handover
                    return
        raise EnvFailure(f"Its own solution does not pass.{offline}{said} {verdict.reason}")

    def _solve(self, sandbox: Sandbox, contents: Contents) -> str:
        """Returns what the solution said, if it failed."""
        if not contents.solution:
            for move in contents.moves:
                Terminal(sandbox, self.settings).use(move)
            return ""
        script = "/solution/solve.sh"
        command = [script] if contents.solution["solve.sh"].content.startswith("#!") else ["bash", script]
        result = sandbox.run(command, seconds=self.job.agent_seconds or self.job.seconds_to_test(self.settings))
        ending = f"was stopped at its {result.limit} limit" if result.limit else f"ended with status {result.status}"
        return "" if result.ok else f" solve.sh {ending}: {result.text[-_SAID:].strip()}"


class TerminalSession(EnvSession):
    """One episode in a sandbox."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts, self._contents = attempts, attempts.job.read()
        self._sandbox = attempts.open(self._contents)
        self._terminal = Terminal(self._sandbox, attempts.settings)
        self._seconds = 0.0
        self._broken: Verdict | None = None
        self.opening = opening(attempts.job, self._sandbox.names())

    def step(self, action: Action) -> StepResult:
        started = time.monotonic()
        try:
            result = self._terminal.use(action)
        except EnvFailure as failure:
            self._broken = self._blamed(failure)
            return StepResult("The terminal no longer works.", valid=False, done=True)
        self._seconds += time.monotonic() - started
        allowed = self._attempts.job.agent_seconds
        return replace(result, done=True) if allowed and self._seconds > allowed else result

    def finish(self, episode: Episode) -> Verdict:
        if self._broken:
            return self._broken
        try:
            work = self._sandbox.collect(everywhere=not self._attempts.handover.plain)
        except EnvFailure as failure:
            return self._blamed(failure)
        self.close()
        return self._attempts.grade(self._contents, work)

    def close(self) -> None:
        self._sandbox.close()

    def _blamed(self, failure: EnvFailure) -> Verdict:
        """Breaking the sandbox must be no way out of a loss. If a new one fails too, this raises: it is an outage."""
        self.close()
        with closing(self._attempts.open(self._contents)) as sandbox:
            sandbox.collect()
        return Verdict(False, 0.0, f"It broke its sandbox. {str(failure)[:_SAID]}")


def opening(job: TerminalTask, names: list[str]) -> str:
    place = f"{job.instruction}\n\nYou are in {job.agent.workdir}."
    if job.agent.workdir == "/":
        return place
    names = sorted((name for name in names if not name.startswith(".git/")), key=lambda name: (name.count("/"), name))
    return f"{place}\n[files: {listed(names) or 'none'}]"
