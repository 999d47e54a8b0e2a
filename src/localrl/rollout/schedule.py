"""The order of training tasks."""

from collections.abc import Sequence
from random import Random

from localrl.envs.protocol import Environment
from localrl.recipe.schema import Recipe
from localrl.records import Task, derive_seed
from localrl.rollout.seat import Job


def scheduled(tasks: Sequence[Task], start: int, count: int, seed: int) -> list[Task]:
    """A slice of an endless series of shuffles, so that any step can be found again without the ones before it."""
    first, last = start // len(tasks), (start + count - 1) // len(tasks)
    series = [task for n in range(first, last + 1) for task in Random(derive_seed(seed, n)).sample(tasks, len(tasks))]
    return series[start % len(tasks) :][:count]


def grpo_jobs(env: Environment, recipe: Recipe, step: int) -> list[Job]:
    """A step's rollouts with their seeds, task after task."""
    assert recipe.grpo
    count, seed = recipe.grpo.tasks_per_step, derive_seed(recipe.seed, "grpo")
    tasks = scheduled(env.tasks("train"), (step - 1) * count, count, seed)
    repeated = [task for task in tasks for _ in range(recipe.grpo.rollouts_a_task)]
    return [Job(task, derive_seed(seed, step, index)) for index, task in enumerate(repeated)]
