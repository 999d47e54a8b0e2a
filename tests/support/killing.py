"""Runs a recipe in a forked process, which is sent SIGKILL at a chosen moment.

A moment is counted in work and not in seconds, so a busy machine does not move it: one of the writes that an unbroken
run makes in its folder, and then a number of function calls.
"""

import json
import multiprocessing
import os
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import localrl

STAGES = {
    "demonstrations": "demonstrate",
    "sft": "SftStage.run",
    "distill": "DistillStage.run",
    "grpo": "GrpoStage.run",
    "verifier": "VerifierStage.run",
    "eval": "EvalStage.run",
    "export": "ExportStage.run",
}
"""The function that each is inside."""
_STAGE_OF = {function: stage for stage, function in STAGES.items()}
_SLOW_TO_IMPORT = [
    "localrl.commands.run.pipeline",
    "localrl.train.sft",
    "localrl.train.grpo.trainer",
    "localrl.export.exporter",
    "bitsandbytes",
    "compressed_tensors",
    "transformers.models.llama.modeling_llama",
]
_LONGEST_SECONDS = 900


@dataclass
class Attempt:
    status: int
    output: str
    writes: list[tuple[str, str]]
    """Each one's stage, and what it was, as in `rename sft/adapter`."""
    killed_in: str | None

    def index(self, write):
        return [name for _, name in self.writes].index(write)


@dataclass
class Moment:
    unbroken: Attempt
    write: int
    """The index of one of its writes."""
    calls: int = 0
    """With 0, the kill comes just before that write. It never comes later than just before the next."""


def attempt(recipe, overrides, folder, moment=None):
    """The processes are forked from one that has imported the libraries, and has done nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_TO_IMPORT)
    output, diary = folder.with_suffix(".output"), folder.with_suffix(".diary")
    process = context.Process(target=_run, args=(recipe, overrides, folder, moment, output, diary))
    process.start()
    try:
        process.join(_LONGEST_SECONDS)
        assert process.exitcode is not None, output.read_text()
    finally:
        process.kill()
    entries = [tuple(json.loads(line)) for line in diary.read_text().splitlines()]
    killed_in = entries.pop()[0] if entries and entries[-1][1] == "kill" else None
    return Attempt(process.exitcode, output.read_text(), entries, killed_in)


def _run(recipe, overrides, folder, moment, output, diary):
    import torch

    torch.set_num_threads(1)
    with output.open("w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    sys.addaudithook(_Watcher(folder, moment, diary.open("w", buffering=1)).hear)
    localrl.run(recipe, overrides, folder)


class _Watcher:
    """A resumed run skips some writes and repeats others. It is placed by those that an unbroken run makes once."""

    def __init__(self, folder, moment, diary):
        self._folder, self._moment, self._diary = folder, moment, diary
        names = [name for _, name in moment.unbroken.writes] if moment else []
        counts = Counter(names)
        self._landmarks = {name: index for index, name in enumerate(names) if counts[name] == 1}
        self._place, self._calls_left = -1, None

    def hear(self, event, arguments):
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._see("write", arguments[0])
        elif event == "os.rename":
            self._see("rename", arguments[1])
        elif event == "shutil.rmtree":
            self._see("delete", arguments[0])

    def _see(self, verb, path):
        if not isinstance(path, str | Path) or not Path(path).is_relative_to(self._folder):
            return
        name = f"{verb} {Path(path).relative_to(self._folder)}"
        self._place = self._landmarks.get(name, self._place + 1)
        self._note(name)
        if self._moment and (self._place >= self._moment.write or self._calls_left is not None):
            if self._calls_left is not None or not self._moment.calls:
                self._kill()
            self._calls_left = self._moment.calls
            sys.setprofile(self._count)

    def _count(self, frame, event, argument):
        self._calls_left -= event in ("call", "c_call")
        if self._calls_left <= 0:
            self._kill()

    def _kill(self):
        sys.setprofile(None)
        self._note("kill")
        os.kill(os.getpid(), signal.SIGKILL)

    def _note(self, name):
        stage = next((_STAGE_OF[function] for function in _callers() if function in _STAGE_OF), "")
        self._diary.write(json.dumps([stage, name]) + "\n")


def _callers():
    frame = sys._getframe()
    while frame := frame.f_back:
        yield frame.f_code.co_qualname
