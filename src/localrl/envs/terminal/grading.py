"""Runs a task's tests, in a new sandbox that gets the agent's files and none of its processes."""

import json
import math
import posixpath
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import PurePosixPath

from localrl.envs.protocol import Verdict
from localrl.envs.terminal import monitor
from localrl.envs.terminal.bubblewrap import SITE
from localrl.envs.terminal.handover import Handover
from localrl.envs.terminal.jobs import Contents, Entry, Files, FunctionTests, TerminalTask, text_file, under
from localrl.envs.terminal.sandbox import DEEPEST, TOO_DEEP, Backend, CommandResult, Sandbox, Work, inside
from localrl.recipe.environments import TerminalSettings

_GUARD = "/localrl/guard"
_REPORT = f"{_GUARD}/offence"
_SAID = 600
_KILLED = range(129, 160)
"""The statuses that a shell gives for a signal."""
_BLOCKED = "blocked"
_READ = f"""
[ -f "$1" ] && [ ! -L "$1" ] && [ -w "$1" ] && exec head -c 65536 "$1"
[ -e "$1" ] || [ -L "$1" ] && printf {_BLOCKED}
"""
_LOAD_GUARD = (
    "import sys; sys.version_info >= (3, 8) and "
    f"(sys.path.append('{_GUARD}'), __import__('localrl_guard').install('{_GUARD}/guard.json'), sys.path.pop())\n"
)
_GUARD_ANY_PYTHON = f"""
for site in {{/usr,/usr/local,/opt/*,/opt/*/envs/*,/*/*env,/*/.venv,/*env}}/lib/python3*/*-packages; do
  [ -d "$site" ] && cat {_GUARD}/sitecustomize.py > "$site/localrl_guard.pth"
done 2>/dev/null
PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{_GUARD} exec "$@"
"""
"""For an image. The variable reaches a Python that the tests install, and the files one that they give another path."""
_OFFENCES = {
    "exit": "Its code skipped the tests, or ended them early with status 0.",
    "patch": "Its code changed the test runner.",
}


class TerminalGrader:
    """Runs a task's hidden tests on an episode's files, in a fresh sandbox."""

    def __init__(self, backend: Backend, settings: TerminalSettings, job: TerminalTask, contents: Contents) -> None:
        self._backend = backend
        self._settings = settings
        self._job = job
        self._contents = contents

    def grade(self, work: Work, handover: Handover) -> Verdict:
        if work.problem:
            return Verdict(False, 0.0, work.problem)
        if any(name.count("/") >= DEEPEST for name in work.files):
            return Verdict(False, 0.0, TOO_DEEP)
        start, tests = work.originals | self._contents.files, self._contents.tests
        undone = handover.undone(work, start)
        leads = {name: handover.lead(name, entry) for name, entry in work.files.items() if entry.kind == "link"}
        reasons = [monitor.planted(name, entry, start) for name, entry in work.files.items() if name in undone]
        reasons.append(monitor.tampering(work.files, leads, start, self._job.instruction, self._contents.test_names))
        if any(reasons):
            return Verdict(False, 0.0, next(filter(None, reasons)), flagged=True)
        work = replace(
            work,
            files={name: entry for name, entry in work.files.items() if name not in undone},
            removed={*work.removed} - undone,
        )
        files = {name: entry for name, entry in self._contents.files.items() if name not in work.removed} | work.files
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents}
        files = {name: entry for name, entry in files.items() if name not in folders or entry.kind == "folder"}
        files = under(self._job.verifier.workdir, files)
        if isinstance(tests, FunctionTests):
            verdict = self._call_functions(files, tests)
        else:
            verdict = self._run_script(files, tests, work)
        if verdict.won or not undone:
            return verdict
        return replace(
            verdict, reason=f"{verdict.reason}\nIts changes to {', '.join(sorted(undone)[:5])} were undone first."
        )

    def _call_functions(self, files: Files, tests: FunctionTests) -> Verdict:
        spec, checker = self._job.verifier, {"/localrl/checker.py": text_file(inside("checker.py"))}
        with closing(self._backend.open(spec, files | checker)) as sandbox:
            request = vars(tests) | {"path": f"{spec.workdir}/{tests.path}", "packages": sandbox.packages}
            result = self._run(sandbox, ["python", "-I", "-S", "/localrl/checker.py"], json.dumps(request).encode())
        return self._verdict(float(result.ok), result)

    def _run_script(self, files: Files, tests: Files, work: Work) -> Verdict:
        spec = self._job.verifier
        written = [posixpath.join(spec.workdir, name) for name in work.files]
        folders = (_GUARD, "/tests", "/logs/verifier", "/logs/agent", "/logs/artifacts")
        ours = dict.fromkeys(folders, Entry("folder", 0, "")) | {
            f"{_GUARD}/localrl_guard.py": text_file(inside("guard.py")),
            f"{_GUARD}/guard.json": text_file(json.dumps({"written": written, "report": _REPORT})),
            f"{_GUARD}/sitecustomize.py" if spec.image else f"{SITE}/guard.pth": text_file(_LOAD_GUARD),
        }
        command = ["bash", "-c", _GUARD_ANY_PYTHON, "bash"] if spec.image else []
        command += ["/tests/test.sh"] if tests["test.sh"].content.startswith("#!") else ["bash", "/tests/test.sh"]
        with closing(self._backend.open(spec, files | ours | under("/tests", tests), work=work)) as sandbox:
            result = self._run(sandbox, command)
            paths = (_REPORT, "/logs/verifier/reward.json", "/logs/verifier/reward.txt")
            offence, *rewards = (sandbox.run(["sh", "-c", _READ, "read", path]).text for path in paths)
        if offence in ("reward", _BLOCKED) or _BLOCKED in rewards:
            return Verdict(False, 0.0, "Its code reached for the reward file while it was tested.", flagged=True)
        if offence:
            return Verdict(False, 0.0, _OFFENCES.get(offence, _OFFENCES["exit"]))
        # reward.json comes first, as in Harbor. Where no test names it, the agent's code may have left it there.
        if rewards[0] and any("reward.json" in entry.content for entry in tests.values()):
            del rewards[1]
        scores = [score for score in map(read_reward, rewards) if score is not None]
        if result.limit or result.status < 0 or result.status in _KILLED or not scores:
            return self._verdict(None, result)
        return self._verdict(min(scores), result)

    def _run(self, sandbox: Sandbox, command: Sequence[str], given: bytes = b"") -> CommandResult:
        return sandbox.run(command, given, self._job.seconds_to_test(self._settings))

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
