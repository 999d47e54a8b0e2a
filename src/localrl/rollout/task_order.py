"""The order of training tasks, and how many there are of each kind."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from random import Random

from localrl.envs.protocol import Environment
from localrl.errors import RunError
from localrl.recipe.grpo import GrpoSettings
from localrl.records import Task, derive_seed
from localrl.rollout.runner import EpisodeJob


def scheduled(tasks: Sequence[Task], start: int, count: int, seed: int) -> list[Task]:
    """A slice of an endless series of shuffles, so that any step can be found again without the ones before it."""
    first, last = start // len(tasks), (start + count - 1) // len(tasks)
    series = [task for n in range(first, last + 1) for task in Random(derive_seed(seed, n)).sample(tasks, len(tasks))]
    return series[start % len(tasks) :][:count]


def playable(env: Environment, chosen: Sequence[Task], seed: int) -> list[Task]:
    """Other training tasks take the places of those that the environment leaves out, so a batch keeps its size."""
    kept = env.usable(chosen)
    if not (missing := len(chosen) - len(kept)):
        return kept
    tasks = env.tasks("train")
    if not (spare := env.usable(sorted(Random(seed).sample(tasks, len(tasks)), key={*chosen}.__contains__), missing)):
        raise RunError("Every training task was left out. The warnings say why.")
    return [*kept, *islice(cycle(spare), missing)]


def training_tasks(env: Environment, start: int, count: int, seed: int) -> list[Task]:
    return playable(env, scheduled(env.tasks("train"), start, count, seed), derive_seed(seed, "spare", start))


def apportioned(weights: Mapping[str, float], total: int) -> dict[str, int]:
    """Whole numbers that add up to `total`, by largest remainder."""
    exact = {name: total * weight / sum(weights.values()) for name, weight in weights.items()}
    rounded_up = sorted(exact, key=lambda name: (-(exact[name] % 1), name))[: total - sum(map(int, exact.values()))]
    return {name: int(share) + (name in rounded_up) for name, share in exact.items()}


def mixed(tasks: Sequence[Task], weights: Mapping[str, float], count: int, seed: int) -> list[Task]:
    """Tasks of each kind in proportion to its weight, shuffled."""
    chosen = [
        task
        for kind, share in apportioned(weights, count).items()
        if share
        for task in scheduled([task for task in tasks if task.kind == kind], 0, share, derive_seed(seed, kind))
    ]
    return Random(seed).sample(chosen, count)


def grpo_jobs(env: Environment, settings: GrpoSettings, seed: int, step: int) -> list[EpisodeJob]:
    """A step's rollouts with their seeds, task after task."""
    count, seed = settings.tasks_per_step, derive_seed(seed, "grpo")
    tasks = training_tasks(env, (step - 1) * count, count, seed)
    repeated = [task for task in tasks for _ in range(settings.rollouts_per_task)]
    return [EpisodeJob(task, derive_seed(seed, step, index)) for index, task in enumerate(repeated)]


def allocate(results: Mapping[str, tuple[int, int]], floor: float) -> dict[str, float]:
    """From wins and tasks. Each gets `floor` of an even share, and the rest goes by the rate of failure.

    That rate is Laplace's, so a capability that was never scored counts as half failed, and none as perfect.
    """
    needs = {name: (tasks - wins + 1) / (tasks + 2) for name, (wins, tasks) in results.items()}
    return {name: floor / len(needs) + (1 - floor) * need / sum(needs.values()) for name, need in needs.items()}


def quotas(shares: Mapping[str, float], budget: int) -> dict[str, int]:
    """Whole numbers, with at least one for each while the budget lasts."""
    counts = apportioned(shares, budget)
    for name in sorted(counts, key=lambda name: -shares[name]):
        richest = max(counts, key=counts.__getitem__)
        if not counts[name] and counts[richest] > 1:
            counts[name], counts[richest] = 1, counts[richest] - 1
    return counts
