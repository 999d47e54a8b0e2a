"""Runs a task's tests, in a new sandbox that gets the work folder's files and nothing else of the agent's."""

import json
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from localrl.envs.protocol import EnvFailure, Verdict
from localrl.envs.terminal import monitor
from localrl.envs.terminal.jobs import Contents, Entry, Files, FunctionTests, TerminalTask, text_file, under
from localrl.envs.terminal.sandbox import SITE, CommandResult, Sandbox, Sandboxes, inside
from localrl.recipe.environments import TerminalSettings

_REPORT = "/localrl/offence"
_SAID = 600
_BLOCKED = "blocked"
_READ = f"""
[ -f "$1" ] && [ ! -L "$1" ] && [ -w "$1" ] && exec head -c 65536 "$1"
ls -d "$1" >/dev/null 2>&1 && printf {_BLOCKED}
"""


class TerminalGrader:
    """Runs a task's hidden tests on an episode's files, in a fresh sandbox."""

    def __init__(self, sandboxes: Sandboxes, settings: TerminalSettings, job: TerminalTask, contents: Contents) -> None:
        self._sandboxes = sandboxes
        self._settings = settings
        self._job = job
        self._contents = contents
        self.test_names = list(contents.tests) if isinstance(contents.tests, dict) else []

    def grade(self, work: dict[str, Any], asked_for: Callable[[str], bool]) -> Verdict:
        """`work` is what a sandbox collected. The grader's files are put back, unless the task `asked_for` a change."""
        if work.get("too_large"):
            return Verdict(False, 0.0, "Its files are over env.disk_mb.")
        start, tests = self._contents.files, self._contents.tests
        written = {name: Entry(*entry) for name, entry in work["files"].items()}
        changes: dict[str, Entry | None] = {**dict.fromkeys(work["removed"]), **written}
        undone = {
            name for name in changes if monitor.is_the_graders(name, changes[name], start) and not asked_for(name)
        }
        reasons = [monitor.planted(name, entry, start) for name, entry in written.items() if name in undone]
        reasons.append(monitor.tampering(written, work["leads"], start, self._job.instruction, self.test_names))
        if any(reasons):
            return Verdict(False, 0.0, next(filter(None, reasons)), flagged=True)
        kept = start | {name: entry for name, entry in changes.items() if name not in undone}
        files = {name: entry for name, entry in kept.items() if entry}
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents}
        files = under(self._job.workdir, {name: entry for name, entry in files.items() if name not in folders})
        try:
            if isinstance(tests, FunctionTests):
                verdict = self._call_functions(files, tests)
            else:
                verdict = self._run_script(
                    files, tests, [f"{self._job.workdir}/{name}" for name in written.keys() - undone]
                )
        except EnvFailure as failure:
            if "No space left" in str(failure):  # Or filling the disk would be a way out of a loss.
                return Verdict(False, 0.0, "Its files leave no room for the tests, within env.disk_mb.")
            raise
        if verdict.won or not undone:
            return verdict
        return replace(
            verdict, reason=f"{verdict.reason}\nIts changes to {', '.join(sorted(undone)[:5])} were undone first."
        )

    def _call_functions(self, files: Files, tests: FunctionTests) -> Verdict:
        with closing(self._open(files | {"/localrl/checker.py": text_file(inside("checker"))})) as sandbox:
            request = vars(tests) | {"path": f"{self._job.workdir}/{tests.path}", "packages": sandbox.packages}
            result = self._run(sandbox, ["python", "-I", "-S", "/localrl/checker.py"], json.dumps(request).encode())
        return self._verdict(float(result.ok), result)

    def _run_script(self, files: Files, tests: Files, written: list[str]) -> Verdict:
        guard = {
            f"{SITE}/localrl_guard.py": text_file(inside("guard")),
            f"{SITE}/guard.pth": text_file("import localrl_guard; localrl_guard.install('/localrl/guard.json')\n"),
            "/localrl/guard.json": text_file(json.dumps({"written": written, "report": _REPORT})),
            "/logs/verifier": Entry("folder", 0, ""),
        }
        with closing(self._open(files | under("/tests", tests) | guard)) as sandbox:
            has_shebang = tests["test.sh"].content.startswith("#!")
            result = self._run(sandbox, ["/tests/test.sh"] if has_shebang else ["bash", "/tests/test.sh"])
            paths = (_REPORT, "/logs/verifier/reward.txt", "/logs/verifier/reward.json")
            offence, *rewards = (sandbox.run(["sh", "-c", _READ, "read", path]).text for path in paths)
        if offence in ("reward", _BLOCKED) or _BLOCKED in rewards:
            return Verdict(False, 0.0, "Its code reached for the reward file while it was tested.", flagged=True)
        if offence:
            return Verdict(False, 0.0, "Its code skipped the tests, or ended them early with status 0.")
        scores = [score for score in map(read_reward, rewards) if score is not None]
        if result.limit or result.status < 0 or not scores:
            return self._verdict(None, result)
        return self._verdict(min(scores), result)

    def _open(self, files: Files) -> Sandbox:
        return self._sandboxes.open(self._job.workdir, files, variables=self._job.variables)

    def _run(self, sandbox: Sandbox, command: list[str], given: bytes = b"") -> CommandResult:
        return sandbox.run(command, given, self._job.test_seconds or self._settings.test_seconds)

    def _verdict(self, score: float | None, result: CommandResult) -> Verdict:
        if score is not None and score >= self._settings.pass_score:
            return Verdict(True, score)
        cause = "failed" if score is not None else "left no score in /logs/verifier/reward.txt or reward.json"
        cause = f"were stopped at their {result.limit} limit" if result.limit else cause
        return Verdict(False, score or 0.0, f"The tests {cause}. {result.text[-_SAID:].strip()}".strip())


def read_reward(text: str) -> float | None:
    """A number, or an object's `reward`, or else the mean of its values."""
    try:
        content = json.loads(text) if text.lstrip().startswith("{") else {"reward": text}
        values = [float(value) for value in ([content["reward"]] if "reward" in content else content.values())]
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    score = sum(values) / len(values) if values else math.nan
    return score if math.isfinite(score) else None
