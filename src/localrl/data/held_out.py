"""Keeps an environment's held-out and validation tasks out of the data that is trained on."""

from collections.abc import Iterator, Sequence

from localrl import console
from localrl.data.gates.overlap import Overlap
from localrl.data.statistics import DataStatistics
from localrl.data.transcripts import Transcript
from localrl.envs.own.logs import log_id
from localrl.envs.protocol import EnvFailure, Environment
from localrl.errors import InputError, RunError
from localrl.records import Message


class HeldOut(Overlap):
    """An environment's held-out tasks. Those that come from logs are also found exactly, however short or common."""

    def __init__(self, env: Environment | None, share: float) -> None:
        tasks = openings(env) if env else {}
        super().__init__(tasks, share)
        self._ids = set(tasks)

    def leak_in(self, messages: Sequence[Message]) -> str:
        if self._ids and (id := log_id(messages)) in self._ids:
            return f"the first question is that of the evaluation task {id}"
        return super().leak_in(messages)


class ScreenedStatistics(DataStatistics):
    """A `DataStatistics` that skips, and counts, conversations that contain a held-out task."""

    def __init__(self, overlap: Overlap) -> None:
        super().__init__()
        self._overlap, self._leaks, self._first = overlap, 0, ""

    def read(self, source: str) -> Iterator[Transcript]:
        for transcript in super().read(source):
            if leak := self._overlap.leak_in(transcript.messages):
                self._leaks += 1
                self._first = self._first or f"In {transcript.row.place}, {leak}."
            else:
                yield transcript

    def announce_leaks(self, setting: str) -> None:
        if self._leaks and self._leaks == self.formats.total():
            raise InputError(f"Every conversation of {setting} holds a task that is held out. {self._first}")
        if self._leaks:
            console.say(f"{self._leaks} conversations of {setting} are left out, as held-out tasks. {self._first}")


def openings(env: Environment) -> dict[str, str]:
    """Of every held-out task, also those that the recipe does not score."""
    tasks, texts = [task for split in ("validation", "seen", "unseen") for task in env.tasks(split)], {}
    with console.progress("Reading the evaluation tasks", len(tasks)) as advance:
        for task in tasks:
            try:
                texts[task.id] = env.opening_of(task)
            except EnvFailure as failure:
                raise RunError(f"The task {task.id} cannot be opened, to look for it in the data: {failure}") from None
            advance(1, "")
    return texts
