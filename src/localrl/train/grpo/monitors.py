"""Watches a GRPO run for steps that teach nothing, for a sampler that has drifted, and for its time limit."""

from collections.abc import Sequence
from statistics import median
from time import monotonic
from typing import Any

from localrl import console
from localrl.errors import RunError
from localrl.recipe.grpo import GrpoSettings

_STALL_STEPS = 5
_GAP_STEPS = 3
_GAP_GROWTH = 5
_STEPS_BEFORE_ESTIMATE = 2


class StallWatch:
    """Warns, with the likely cause, after five steps in which every advantage is zero."""

    def __init__(self) -> None:
        self._flat_steps = 0

    def see(self, metrics: dict[str, Any]) -> None:
        self._flat_steps = self._flat_steps + 1 if metrics["flat_groups"] == 1 else 0
        if self._flat_steps % (4 * _STALL_STEPS) == _STALL_STEPS and metrics["episodes"]:
            console.warn(
                f"For {self._flat_steps} steps, the rollouts of each group have all had the same reward, "
                f"so nothing is being learned. {_cause(metrics)}"
            )


def _cause(metrics: dict[str, Any]) -> str:
    if metrics["success"] == 1:
        return "Every episode is won at the same cost: these tasks are mastered, and training can stop."
    if metrics["flagged"] + metrics["endings"].get("vetoed", 0) > metrics["episodes"] / 2:
        return "Most episodes are flagged or vetoed. Their reasons are in the run's episodes folder."
    if metrics["cut_off"] > metrics["steps"] / 2:
        return "Most replies are cut off. Raise agent.max_reply_tokens, or turn agent.thinking off."
    if metrics["endings"].get("out_of_context", 0) > metrics["episodes"] / 2:
        return "Most episodes run out of context. Raise model.max_length, or set harness.window."
    if metrics["success"] == 0 and metrics["endings"].get("lost", 0) > metrics["episodes"] / 2:
        return "No episode is won. If the replies in the run's episodes folder are wrong indeed, train with SFT first."
    if metrics["success"] == 0:
        return "No episode is won. Train on more demonstrations first, or raise env.max_steps."
    return "Each task is always won or always lost. Raise grpo.temperature or grpo.group_size."


def require_agreement(gaps: Sequence[float], rounding: float, allowed: float | None) -> None:
    """Raises if the mean gap between the sampler's and the trainer's log-probs is over `rounding`, or keeps growing.

    `gaps` has one for each step so far. `allowed` replaces both tests.
    """
    limit = allowed or rounding
    start, recent = gaps[:_GAP_STEPS], gaps[_GAP_STEPS:][-_GAP_STEPS:]
    has_grown = len(recent) == _GAP_STEPS and min(recent) > max(_GAP_GROWTH * median(start), rounding / _GAP_GROWTH)
    if not gaps[-1] <= limit:
        finding = f"differ by {gaps[-1]:.2g} a token, over the limit of {limit:.2g}"
    elif not allowed and has_grown:
        finding = f"have drifted apart, from {median(start):.2g} a token at the start to {gaps[-1]:.2g}"
    else:
        return
    raise RunError(
        f"The sampler's and the trainer's log-probs {finding}. Episodes may be coming from another model than the one "
        "being trained, so this step was not saved. Resume on the plain path with model.backend=transformers "
        "model.share_prefixes=false, or accept the gap with grpo.max_sampler_gap."
    )


class TimeLimit:
    """Estimates the time that GRPO has left, and says whether another step fits in `grpo.max_hours`."""

    def __init__(self, settings: GrpoSettings, done: int, seconds: float) -> None:
        """`seconds` is what the `done` steps took, before the run was resumed."""
        self._settings = settings
        self._estimate_at = done + _STEPS_BEFORE_ESTIMATE
        self._started = monotonic() - seconds

    def allows_another(self, done: int) -> bool:
        """Whether one more step of the mean length would end in time. The first always runs."""
        return done == 0 or self._steps_in_time(done) > done

    def estimate(self, done: int) -> None:
        settings = self._settings
        if done != self._estimate_at or done >= settings.steps:
            return
        pace, steps = (monotonic() - self._started) / done, self._steps_in_time(done)
        left = _duration(pace * (settings.steps - done))
        line = f"A GRPO step takes {_duration(pace)}, so the other {settings.steps - done} will take about {left}."
        if steps < settings.steps:
            line += f" grpo.max_hours will stop it near step {max(steps, done)}."
        console.say(line)

    def _steps_in_time(self, done: int) -> int:
        hours, steps = self._settings.max_hours, self._settings.steps
        return steps if hours is None else int(min(3600 * hours * done / (monotonic() - self._started), steps))


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
