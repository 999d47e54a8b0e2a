"""Validation: scores the policy on tasks set aside from training, so that no stage hands on a worse model."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import TYPE_CHECKING, Any

from scipy import stats

from localrl import console
from localrl.envs.protocol import USUAL_VALIDATION_TASKS, Environment
from localrl.errors import RunError
from localrl.evaluation.scores import behaviour, mention_trouble
from localrl.harness.experience import Experience
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.grpo import GrpoSettings
from localrl.records import Episode, Task, derive_seed
from localrl.rewards.combined import Rewards
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Agent
from localrl.rollout.runner import EpisodeJob
from localrl.rollout.search.attempts import attempt

if TYPE_CHECKING:
    from localrl.train.actor import Actor

Figures = dict[str, Any]
"""Means over the tasks, and under `by_task` a list for each measure, with None where an episode has no value."""
_TRIES = 2
"""A task that fails each time counts as lost, since a bad model can hang its environment."""
_CHANCE = 0.1
"""A lead is clear if the sign test gives luck less than this chance of it. Four tasks to none are enough."""
_DECISIVE_LEAD = 0.5
"""A lead in success that is clear on however few tasks."""


class Validator:
    """Plays a model on the validation tasks, or on the first training tasks if none are set aside.

    Every model gets the same seeds, which derive from `seed` and `purpose`, and decodes as in `evaluation`.
    """

    def __init__(
        self,
        env: Environment,
        evaluation: EvalSettings | None,
        seed: int,
        purpose: str = "validation",
        most_training_tasks: int = USUAL_VALIDATION_TASKS,
    ) -> None:
        self._env, self._evaluation = env, evaluation or EvalSettings()
        set_aside = env.usable(env.tasks("validation"))
        self.split = "validation" if set_aside else "train"
        self.tasks = set_aside or env.usable(dict.fromkeys(env.tasks("train")), most_training_tasks)
        if not self.tasks and env.tasks("train"):
            raise RunError("Every training task was left out. The warnings say why.")
        self._jobs = [EpisodeJob(task, derive_seed(seed, purpose, task.id)) for task in self.tasks]

    @property
    def evidence(self) -> str:
        where = "tasks that were set aside" if self.split == "validation" else "training tasks, as none are set aside"
        return f"{len(self.tasks)} {where}"

    def play(self, engine: RolloutEngine, agent: Agent, experience: Experience) -> list[Episode]:
        """Episodes as evaluation plays them, with the verifier and the attempts of the engine's harness."""
        experience = experience.with_entries(()) if self._evaluation.empty_experience else experience
        with console.progress("Validating", len(self._jobs), at_once=engine.spec.agent.parallel) as advance:
            episodes = attempt(engine, self._jobs, agent, experience, lambda episode: advance(1, ""))
        mention_trouble(episodes)
        return episodes

    def score(self, actor: "Actor", experience: Experience, grpo: GrpoSettings | None = None) -> Figures:
        """Figures for the policy's present weights. If it wins nothing, `grpo`'s rewards, less costs, are added."""
        started, agent = time.monotonic(), actor.agent(self._evaluation.temperature)
        with ExitStack() as worlds:
            episodes: dict[Task, Episode] = {}
            for _ in range(_TRIES):
                if left := [job for job in self._jobs if job.task not in episodes or episodes[job.task].failed]:
                    played = worlds.enter_context(actor.engine.played_for_rewards(left, agent, experience))
                    episodes |= {job.task: episode for job, episode in zip(left, played, strict=True)}
            figures = self._figures(list(episodes.values()), grpo)
        return figures | {"seconds": {"rollout": round(time.monotonic() - started, 2)}}

    def _figures(self, episodes: Sequence[Episode], grpo: GrpoSettings | None) -> Figures:
        if not (played := [episode for episode in episodes if not episode.failed]):
            raise RunError(f"No validation task could be played. The first: {episodes[0].error}")
        by_task: dict[str, list[Any]] = {
            "success": [int(episode.won) for episode in episodes],
            "score": [episode.score if episode.is_counted and not episode.ungraded else None for episode in episodes],
            "harness_calls": [episode.harness_calls for episode in episodes],
        }
        figures = behaviour(played) | {"failed": len(episodes) - len(played), "success": fmean(by_task["success"])}
        if grpo and not any(episode.won or episode.score for episode in played):
            by_task["reward"] = self._earned(episodes, grpo)
            figures["reward"] = fmean(_values({"by_task": by_task}, "reward", ()))
        return figures | {"by_task": by_task}

    def _earned(self, episodes: Sequence[Episode], grpo: GrpoSettings) -> list[float | None]:
        """Always as at the first step, and with a state of its own, so that the rewards of two steps compare."""
        rewards = Rewards(grpo, self._env)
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
        if _is_clear(leads) or (measure == "success" and sum(leads) > _DECISIVE_LEAD * len(leads)):
            return True
        if sum(leads) < 0:
            return False
    # A model that has stopped trying makes few calls, so they count only where both won.
    calls = zip(first["harness_calls"], second["harness_calls"], first["success"], second["success"], strict=True)
    return _is_clear([b - a for a, b, *won in calls if all(won)])


def describe(figures: Figures) -> str:
    reward = f", reward {figures['reward']:.3g}" if "reward" in figures else ""
    calls = figures["harness_calls"] + figures.get("tool_calls", 0)  # Release 0.1 counted no tool calls.
    return f"success {figures['success']:.0%}{reward}, calls {calls:.2f}"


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
