"""Lets a teacher play, and builds experience from what it sees."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random

from localrl import console
from localrl.errors import RunError
from localrl.harness.experience import Experience
from localrl.recipe.sft import SftSettings
from localrl.records import Episode, derive_seed
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Agent
from localrl.rollout.runner import EpisodeJob, scaffolded
from localrl.rollout.task_order import mixed, playable, scheduled
from localrl.runs.logs import read_episodes, write_episodes

BATCH = 16


def demonstrate(
    engine: RolloutEngine, teacher: Agent, experience: Experience, settings: SftSettings, seed: int, folder: Path
) -> tuple[list[Episode], Experience]:
    """With example scaffolds, each episode is played under one of them, or under none."""
    tasks, count = engine.spec.env.tasks("train"), settings.demonstrations
    episodes: list[Episode] = []
    order = derive_seed(seed, "demonstrations")
    weights = {task.kind: 1.0 for task in tasks} | settings.mixture
    series = mixed(tasks, weights, count, order) if settings.mixture else scheduled(tasks, 0, count, order)

    def play(start: int) -> list[Episode]:
        chosen = playable(engine.spec.env, series[start : start + BATCH], derive_seed(order, start))
        jobs = [EpisodeJob(task, derive_seed(seed, "teacher", start + i)) for i, task in enumerate(chosen)]
        if settings.scaffolds:
            options = [None, *settings.scaffolds]
            jobs = [job._replace(guidance=scaffolded(Random(job.seed).choice(options))) for job in jobs]
        return engine.play(jobs, teacher, experience)

    edited = folder / "demonstrations.experience.json"  # A model's edits cannot be worked out again.
    learned = Experience.load(edited) if engine.consolidator and edited.is_file() else experience
    done, experience = learned.generation - experience.generation, learned
    with console.progress("Demonstrations", count) as advance:
        for number, start in enumerate(range(0, count, BATCH), 1):
            batch = played_once(folder / f"demonstrations-{number:06d}.jsonl", partial(play, start))
            if number > done:
                experience = engine.learn(experience, batch)
                if engine.consolidator:
                    experience.save(edited)
            episodes += batch
            advance(len(batch), f"{sum(episode.won for episode in episodes)} won")
    if failures := [episode.error for episode in episodes if episode.failed]:
        console.warn(f"{len(failures)} of {count} demonstrations could not be played. The first: {failures[0]}")
    if not any(episode.won for episode in episodes):
        reasons = (f"In task {episode.task.id}: {episode.reason}" for episode in episodes if episode.reason)
        raise RunError(
            f"The teacher won none of its {count} episodes, so there is nothing to imitate. "
            f"They are in {folder}. {next(reasons, 'Try another env.max_steps or sft.teacher, with a new --out.')}"
        )
    return episodes, experience


def played_once(path: Path, play: Callable[[], list[Episode]]) -> list[Episode]:
    """A batch is saved as it ends, and is read back in place of being played again."""
    if path.is_file():
        return read_episodes(path)
    batch = play()
    if not all(episode.failed for episode in batch):  # An outage is not worth keeping.
        write_episodes(path, batch)
    return batch
