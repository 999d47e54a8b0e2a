"""Validation figures that are given, and not played."""

from statistics import fmean

from localrl.train.validation import Validator


def figures(wins, calls=None, **others):
    by_task = {"success": wins, "score": wins, "harness_calls": calls or [1] * len(wins), **others}
    means = {name: fmean(values) for name, values in by_task.items()}
    return means | {"by_task": by_task, "seconds": {"rollout": 0}}


def script_validation(monkeypatch, *successes):
    """Each is the share of 100 tasks that the next validation wins, or what it raises."""
    left = iter(successes)

    def score(validator, actor, experience, grpo=None):
        if not isinstance(success := next(left), float):
            raise success
        return figures([int(task < round(100 * success)) for task in range(100)])

    monkeypatch.setattr(Validator, "score", score)
