"""Lets a teacher play, and builds experience from what it sees."""

from pathlib import Path

from localrl import console
from localrl.errors import RunError
from localrl.harness.experience import Experience
from localrl.records import Episode, derive_seed
from localrl.rollout.driver import Driver
from localrl.rollout.loop import Agent
from localrl.rollout.schedule import scheduled
from localrl.runs.logs import read_episodes, write_episodes

_BATCH = 16


def demonstrate(
    driver: Driver, teacher: Agent, experience: Experience, count: int, seed: int, folder: Path
) -> tuple[list[Episode], Experience]:
    """Each batch is saved as it ends, and is read back in place of being played again."""
    tasks = driver.rules.env.tasks("train")
    episodes: list[Episode] = []
    with console.progress("Demonstrations", count) as advance:
        for start in range(0, count, _BATCH):
            path = folder / f"demonstrations-{start // _BATCH + 1:06d}.jsonl"
            if path.is_file():
                batch = read_episodes(path)
            else:
                chosen = scheduled(tasks, start, min(_BATCH, count - start), derive_seed(seed, "demonstrations"))
                jobs = [(task, derive_seed(seed, "teacher", start + i)) for i, task in enumerate(chosen)]
                batch = driver.play(jobs, teacher, experience)
                if not all(episode.failed for episode in batch):  # An outage is not worth keeping.
                    write_episodes(path, batch)
            experience = driver.learn(experience, batch)
            episodes += batch
            advance(len(batch), f"{sum(episode.won for episode in episodes)} won")
    if failures := [episode.error for episode in episodes if episode.failed]:
        console.warn(f"{len(failures)} of {count} demonstrations could not be played. The first: {failures[0]}")
    if not any(episode.won for episode in episodes):
        raise RunError(
            f"The teacher won none of its {count} episodes, so there is nothing to imitate. "
            f"They are in {folder}. Try another env.max_steps or sft.teacher, with a new --out."
        )
    return episodes, experience
