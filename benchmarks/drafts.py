"""Plays a finished run's unseen tasks with and without drafts, and counts forward passes for each sampled token.

python -m benchmarks.drafts RUN [KEY=VALUE ...] [--episodes 8]
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

from localrl.recipe.loading import load_recipe
from localrl.records import Episode
from localrl.runs.folder import RunFolder
from localrl.runtime.loading import Runtime, load_experience
from localrl.sampling import shared
from localrl.sampling.paged import KVPool


def play(runtime: Runtime, run: RunFolder, episodes: int, most_drafted: int) -> list[list[int]]:
    counts, compute = Counter[str](), KVPool.compute

    def counted(pool: KVPool, policy: Any, spans: Any) -> Any:
        counts["passes"] += 1
        counts["joined"] += sum(span.outputs > 0 for span in spans)
        counts["computed"] += sum(len(span.ids) for span in spans)
        return compute(pool, policy, spans)

    jobs = [(task, seed) for seed, task in enumerate(runtime.engine.spec.env.tasks("unseen")[:episodes])]
    start = time.process_time()
    with mock.patch.object(KVPool, "compute", counted), mock.patch.object(shared, "MOST_DRAFTED", most_drafted):
        played: list[Episode] = runtime.engine.play(
            jobs, runtime.actor.agent(1.0), load_experience(run, runtime.experience)
        )
    replies = [tokens.reply for episode in played for tokens in episode.tokens()]
    sampled = sum(map(len, replies))
    print(
        f"{'with' if most_drafted else 'no':4} drafts: {sampled} tokens sampled in {counts['passes']} passes, "
        f"{counts['joined'] / sampled:.2f} passes of a reply for each token, {counts['computed']} tokens computed, "
        f"{time.process_time() - start:.1f} s of CPU",
        flush=True,
    )
    return replies


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--episodes", type=int, default=8)
    arguments = parser.parse_args()
    run = RunFolder(arguments.run)
    recipe = load_recipe(run.recipe, ["agent.wait_for_games=true", *arguments.overrides])
    with Runtime(recipe) as runtime, runtime.running(run.adapter(run.trained_stages()[-1])):
        plain, drafted = (play(runtime, run, arguments.episodes, most) for most in (0, shared.MOST_DRAFTED))
    print("The replies are the same." if plain == drafted else "Some replies differ.")


if __name__ == "__main__":
    main()
