"""How the GRPO loop grows with turns and with steps, and what overlap gains in a slow environment.

    python benchmarks/grpo_loop.py

The model is tiny and random, as these are properties of the loop. Whatever token it draws is read as a move.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psutil

from localrl.chat.tool_calls import assistant_message
from localrl.commands.doctor.tiny import save_model, varied_rewards
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import resolve
from localrl.rewards.combined import Rewards
from localrl.runtime.loading import Runtime
from localrl.train.grpo.trainer import GrpoTrainer

WORLD = '''
import random, time

class Environment:
    def reset(self, seed):
        return f"Room {seed}. Find the pan."

    def go(self, place: str):
        """Go.

        Args:
            place: Where.
        """
        time.sleep(random.SystemRandom().expovariate(1) * SECONDS)
        return f"Mug {random.SystemRandom().random():.4f}."
'''


@contextmanager
def loop(folder: Path, turns: int, seconds: float = 0, **grpo: Any) -> Iterator[tuple[GrpoTrainer, Runtime]]:
    (folder / "world.py").write_text(f"SECONDS = {seconds}\n{WORLD}")
    raw = {
        "model": {
            "name": str(folder / "model"),
            "precision": "float32",
            "gradient_checkpointing": False,
            "max_length": 2048,
        },
        "env": {"name": "tools", "file": str(folder / "world.py"), "max_steps": turns},
        "agent": {"actions": "text", "max_reply_tokens": 4},
        "harness": {"mode": "off"},
        "grpo": {"tasks_per_step": 2, "group_size": 4, "rewards": varied_rewards(folder), "protect_wins": False} | grpo,
    }
    recipe = resolve(raw)
    settings = recipe.grpo or GrpoSettings()
    with Runtime(recipe) as runtime:
        runtime.chat.stop_ids = frozenset(range(len(runtime.chat.tokenizer)))  # Each reply is one token.
        runtime.chat.parse = lambda ids, tools=(): assistant_message(f"go {ids[0]}")  # type: ignore[method-assign]
        with closing(GrpoTrainer(runtime.actor, settings, Rewards(settings), runtime.experience)) as trainer:
            yield trainer, runtime


def tokens_computed(folder: Path, turns: int) -> int:
    counts: list[int] = []
    with loop(folder, turns) as (trainer, runtime):
        runtime.policy.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, ids: counts.append(ids[0].numel())
        )
        episodes, metrics = trainer.step(1)
    assert not metrics["flat_groups"] and all(len(episode.turns) == turns for episode in episodes)
    return sum(counts)


def steps_a_minute(folder: Path, asynchronous: dict[str, int] | None, steps: int = 12) -> float:
    with loop(folder, 6, 0.2, steps=steps, asynchronous=asynchronous) as (trainer, _):
        started = time.perf_counter()
        for step in range(1, steps + 1):
            trainer.step(step)
        return 60 * steps / (time.perf_counter() - started)


def main(folder: Path) -> None:
    save_model(folder / "model")
    few, many = (tokens_computed(folder, turns) for turns in (4, 40))
    print(f"4 turns: {few} tokens computed. 40 turns: {many}, which is {many / few:.2f} times as many.", flush=True)
    in_turn = steps_a_minute(folder, None)
    for ahead in (1, 2):
        pace = steps_a_minute(folder, {"ahead": ahead})
        print(f"{ahead} ahead: {pace:.1f} steps a minute against {in_turn:.1f}, {pace / in_turn:.2f} times", flush=True)
    with loop(folder, 3, steps=200) as (trainer, _):
        for step in range(1, 201):
            trainer.step(step)
            if step in (10, 50, 100, 200):
                print(f"After step {step}: {psutil.Process().memory_info().rss / 2**20:.0f} MiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
