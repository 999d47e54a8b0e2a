"""Turns the score that the user's code or rows give an episode into its verdict."""

import math
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from localrl import console
from localrl.envs.crashes import Crash
from localrl.envs.protocol import Unresponsive, Verdict
from localrl.envs.trl_form import TrlFunction, finite, scalar
from localrl.recipe.importing import import_callable, import_file
from localrl.records import Episode, Task

Grader = Callable[[Episode], tuple[Any, str]]
"""Gives a score, or None where it does not apply, and the reason for a loss if it has one. It raises `Crash`."""

_TASKS_AT_FIRST, _EPISODES_AT_FIRST = 16, 64


class NoVerdict(Exception):
    """A grading model was reached, and gave no score that can be read."""


class Grading:
    """Turns a grader's scores into verdicts.

    A crash or a hang of the grader is a loss, as the reply has usually caused it and must gain nothing by that.
    It shows the first crash and an early loss, since a broken grader looks like a model that loses everything.
    """

    def __init__(self, name: str, pass_score: float) -> None:
        self._name = name
        self._pass_score = pass_score
        self._lowest = 0.0 if pass_score > 0 else pass_score - 1
        self._lock = threading.Lock()
        self._first: list[str] = []
        """The tasks of the first episodes."""
        self._has_won = self._has_crashed = False
        self._loss = ""
        """An example, until it has been shown."""

    def verdict(self, episode: Episode, grader: Grader) -> Verdict:
        try:
            score, reason = grader(episode)
            if isinstance(score := scalar(score), float) and not math.isfinite(score):
                episode.ungraded, reason = "crashed", f"{self._name} returned {score}."
            elif score is None:
                episode.ungraded, reason = "abstained", f"{self._name} returned None."
        except Crash as crash:
            episode.ungraded, reason = "crashed", f"{self._name} raised {crash}"
        except NoVerdict as problem:
            episode.ungraded, reason = "crashed", str(problem)
        except Unresponsive as failure:
            episode.ungraded, reason = "hung", f"{self._name} did not return. {failure}"
        score = self._lowest if episode.ungraded else finite(self._name, score)
        verdict = Verdict(score >= self._pass_score, score, reason)
        with self._lock:
            self._watch(episode, verdict)
        return verdict

    def unfinished(self, episode: Episode) -> Verdict:
        """For an episode whose agent never gave a result, and whose `reason` says why."""
        if episode.ending == "crashed" or episode.ending == "hung":
            episode.ungraded = episode.ending
        verdict = Verdict(False, self._lowest, episode.reason)
        with self._lock:
            self._watch(episode, verdict)
        return verdict

    def _watch(self, episode: Episode, verdict: Verdict) -> None:
        example = f"In task {episode.task.id}: {verdict.reason}"
        self._has_won |= verdict.won
        if episode.broke_grader and not self._has_crashed:
            self._has_crashed = True
            console.warn(f"An episode that crashes or hangs the {episode.what_broke} counts as lost. {example}")
        if not self._is_past_the_start():
            self._first.append(episode.task.id)
            if verdict.reason and not episode.broke_grader:
                self._loss = self._loss or example
        if self._is_past_the_start():
            self.show_a_loss()

    def _is_past_the_start(self) -> bool:
        return len(self._first) >= _EPISODES_AT_FIRST or len(set(self._first)) >= _TASKS_AT_FIRST

    def show_a_loss(self) -> None:
        """Also to be called when the environment closes, for a run too short to have shown one."""
        loss, self._loss = self._loss, ""
        if loss and not self._has_won:
            console.warn(f"None of the first {len(self._first)} episodes was won. {loss}")


def by_function(file: str, name: str, tasks: Sequence[Task], has_world: bool) -> Grader:
    function = TrlFunction(import_callable(import_file(Path(file), "env.file"), name, "env.verdict"), name)
    function.require_inputs("env.verdict", tasks, (), has_world)
    one_at_a_time = threading.Lock()

    def grade(episode: Episode) -> tuple[Any, str]:
        with one_at_a_time:
            return function([episode])[0], ""

    return grade
