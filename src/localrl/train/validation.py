"""Scores the policy along the way, on training tasks that were set aside, and knows which step did best."""

import time
from typing import Any

from localrl import console
from localrl.errors import RunError
from localrl.evaluation.scores import behaviour
from localrl.harness.experience import Experience
from localrl.records import derive_seed
from localrl.rollout.asks import Agent
from localrl.rollout.driver import Driver
from localrl.runs.logs import MetricsLog


class Validation:
    """Its whole state is in the log, so it resumes with it."""

    def __init__(self, driver: Driver, log: MetricsLog, seed: int) -> None:
        self._driver = driver
        self._log = log
        self._seed = seed

    def has(self, step: int) -> bool:
        return any(row["step"] == step for row in self._log.rows)

    def score(self, step: int, agent: Agent, experience: Experience) -> None:
        started, tasks = time.monotonic(), self._driver.rules.env.tasks("validation")
        jobs = [(task, derive_seed(self._seed, "validation", task.id)) for task in tasks]
        episodes = self._driver.play(jobs, agent, experience)
        scored = [episode for episode in episodes if not episode.failed]
        if not scored:
            raise RunError(f"No validation task could be played. The first: {episodes[0].error}")
        seconds = {"rollout": round(time.monotonic() - started, 2)}
        self._log.append(step, behaviour(scored) | {"failed": len(episodes) - len(scored), "seconds": seconds})
        console.say(f"Validation at {_describe(self._log.rows[-1])}.")

    def ranking(self) -> list[int]:
        """The steps, best first. Step 0 is there to compare with, but is no result of GRPO."""
        return [row["step"] for row in sorted(self._log.rows, key=_rank, reverse=True) if row["step"]]

    def announce(self, step: int) -> None:
        if kept := next((row for row in self._log.rows if row["step"] == step), None):
            console.say(f"Keeping the adapter of {_describe(kept)}.")
            if _rank(first := self._log.rows[0])[:-1] > _rank(kept)[:-1]:
                console.warn(f"The model did better before GRPO, at {_describe(first)}.")


def _rank(row: dict[str, Any]) -> tuple[float, float, float, int]:
    return row["success"], row.get("score", 0), -row["harness_calls"], row["step"]


def _describe(row: dict[str, Any]) -> str:
    return f"step {row['step']}: success {row['success']:.0%}, calls {row['harness_calls']:.2f}"
