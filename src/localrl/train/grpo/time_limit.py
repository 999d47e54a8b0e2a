"""GRPO's time: how long it will take, and when `grpo.max_hours` ends it."""

from time import monotonic

from localrl import console
from localrl.recipe.grpo import GrpoSettings

_STEPS_BEFORE_ESTIMATE = 2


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
