"""Validation: scores the policy on tasks set aside from training, so that no stage hands on a worse model."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from scipy import stats

from localrl.chat.format import ChatFormat
from localrl.envs.protocol import USUAL_VALIDATION_TASKS
from localrl.errors import RunError
from localrl.evaluation.scores import behaviour
from localrl.harness.experience import Experience
from localrl.models.policy import Policy
from localrl.recipe.schema import Recipe
from localrl.records import Episode, Task, derive_seed
from localrl.rewards.combined import Rewards
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.runner import EpisodeJob
from localrl.sampling.policy_sampler import PolicySampler

Figures = dict[str, Any]
"""Means over the tasks, and under `by_task` a list for each measure, with None where an episode has no value."""
_TRIES = 2
"""A task that fails each time counts as lost, since a bad model can hang its environment."""
_CHANCE = 0.1
"""A lead is clear if the sign test gives luck less than this chance of it. Four tasks to none are enough."""
_LANDSLIDE = 0.5
"""A lead in success that is clear on however few tasks."""


class Validator:
    """Plays the validation tasks with the policy's present weights. With none set aside, it plays training tasks."""

    def __init__(self, policy: Policy, chat: ChatFormat, engine: RolloutEngine, recipe: Recipe) -> None:
        self._policy, self._chat, self._engine, self._recipe = policy, chat, engine, recipe
        env = engine.spec.env
        self.split = "validation" if env.tasks("validation") else "train"
        self.tasks = env.tasks("validation") or list(dict.fromkeys(env.tasks("train")))[:USUAL_VALIDATION_TASKS]

    @property
    def evidence(self) -> str:
        where = "tasks that were set aside" if self.split == "validation" else "training tasks, as none are set aside"
        return f"{len(self.tasks)} {where}"

    def score(self, experience: Experience, by_reward: bool = False) -> Figures:
        """It decodes as evaluation will. `by_reward` adds GRPO's rewards, less costs, where nothing else is earned."""
        recipe, started = self._recipe, time.monotonic()
        temperature = recipe.eval.temperature if recipe.eval else 0.0
        agent = ModelAgent(PolicySampler(self._policy), self._chat, recipe.agent, recipe.model.max_length, temperature)
        jobs = [EpisodeJob(task, derive_seed(recipe.seed, "validation", task.id)) for task in self.tasks]
        with ExitStack() as worlds:
            episodes: dict[Task, Episode] = {}
            for _ in range(_TRIES):
                if left := [job for job in jobs if job.task not in episodes or episodes[job.task].failed]:
                    played = worlds.enter_context(self._engine.played_for_rewards(left, agent, experience))
                    episodes |= {job.task: episode for job, episode in zip(left, played, strict=True)}
            figures = self._figures(list(episodes.values()), by_reward)
        return figures | {"seconds": {"rollout": round(time.monotonic() - started, 2)}}

    def _figures(self, episodes: Sequence[Episode], by_reward: bool) -> Figures:
        if not (played := [episode for episode in episodes if not episode.failed]):
            raise RunError(f"No validation task could be played. The first: {episodes[0].error}")
        by_task: dict[str, list[Any]] = {
            "success": [int(episode.won) for episode in episodes],
            "score": [episode.score if episode.is_counted and not episode.ungraded else None for episode in episodes],
            "harness_calls": [episode.harness_calls for episode in episodes],
        }
        figures = behaviour(played) | {"failed": len(episodes) - len(played), "success": fmean(by_task["success"])}
        if by_reward and not any(episode.won or episode.score for episode in played):
            by_task["reward"] = self._earned(episodes)
            figures["reward"] = fmean(_values({"by_task": by_task}, "reward", ()))
        return figures | {"by_task": by_task}

    def _earned(self, episodes: Sequence[Episode]) -> list[float | None]:
        """Always as at the first step, and with a state of its own, so that the rewards of two steps compare."""
        assert self._recipe.grpo
        rewards = Rewards(self._recipe.grpo, self._engine.spec.env)
        rewards.score([[episode] for episode in episodes], 1)
        return [rewards.earned(one) if one.is_counted and not one.broke_grader else None for one in episodes]


def ranking(rows: Sequence[Figures], among: Collection[int]) -> list[int]:
    """The steps `among` that were validated, best first, with no regard to noise."""
    return [row["step"] for row in sorted(rows, key=lambda row: _rank(row, rows), reverse=True) if row["step"] in among]


def clearly_better(earlier: Figures, later: Figures) -> bool:
    """Whether to undo the training between the two: by success first and calls second, and never for noise."""
    both = earlier, later
    if "by_task" not in earlier or "by_task" not in later:  # Release 0.1 logged only means.
        return _rank(earlier, both) > _rank(later, both)
    first, second = earlier["by_task"], later["by_task"]
    for measure in (name for name in ("success", "score", "reward") if name in first and name in second):
        leads = [a - b for a, b in zip(*(_values(row, measure, both) for row in both), strict=True)]
        if _is_clear(leads) or (measure == "success" and sum(leads) > _LANDSLIDE * len(leads)):
            return True
        if sum(leads) < 0:
            return False
    # A model that has stopped trying makes few calls, so they count only where both won.
    calls = zip(first["harness_calls"], second["harness_calls"], first["success"], second["success"], strict=True)
    return _is_clear([b - a for a, b, *won in calls if all(won)])


def describe(figures: Figures) -> str:
    reward = f", reward {figures['reward']:.3g}" if "reward" in figures else ""
    return f"success {figures['success']:.0%}{reward}, calls {figures['harness_calls']:.2f}"


def _is_clear(leads: Sequence[float]) -> bool:
    ahead, differing = sum(lead > 0 for lead in leads), sum(lead != 0 for lead in leads)
    return sum(leads) > 0 and bool(stats.binomtest(ahead, differing, alternative="greater").pvalue < _CHANCE)


def _values(row: Figures, measure: str, rivals: Sequence[Figures]) -> list[float]:
    """An episode with no value gets 0, or less than any that a rival has, where those can be negative."""
    known = (value for one in (row, *rivals) for value in one.get("by_task", {}).get(measure, ()) if value)
    lowest = 2 * min([0, *known])
    return [lowest if value is None else value for value in row["by_task"][measure]]


def _rank(row: Figures, rivals: Sequence[Figures]) -> tuple[float, ...]:
    score, reward = (
        fmean(_values(row, name, rivals)) if name in row.get("by_task", ()) else row.get(name, 0)
        for name in ("score", "reward")
    )
    return row["success"], score, reward, -row["harness_calls"], row["step"]
