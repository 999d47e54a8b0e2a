"""Times rollouts of the example agent through the endpoint, and of the same task as `env.name: tools`.

    python -m benchmarks.agent_endpoint RUN

RUN is a run of `own-agent`. Its SFT adapter plays both, in turn, on the same tasks with the same seeds.
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from localrl.recipe.loading import load_recipe
from localrl.recipe.lookup import bundled_folder
from localrl.runtime.loading import Runtime

TOOLS = '''
import zlib


def search(item: int) -> dict:
    """Look up an item's price.

    Args:
        item: Item.
    """
    return {"price": 10 + zlib.crc32(str(item).encode()) % 90}
'''


def rollout(runtime: Runtime, tasks: int, group_size: int, seed: int) -> dict[str, float]:
    chosen = sorted(runtime.engine.spec.env.tasks("train"), key=lambda task: task.id)[seed * tasks :][:tasks]
    jobs = [(task, seed * group_size + number) for task in chosen for number in range(group_size)]
    started = time.perf_counter()
    episodes = runtime.engine.play(jobs, runtime.actor.agent(1.0), runtime.experience)
    return {
        "seconds": time.perf_counter() - started,
        "turns": sum(len(episode.turns) for episode in episodes),
        "sampled_tokens": sum(len(tokens.reply) for episode in episodes for tokens in episode.tokens()),
        "won": sum(episode.won for episode in episodes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--tasks", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=6)
    options = parser.parse_args()
    common = [f"model.adapter={options.run.resolve() / 'sft/adapter'}", "agent.ollama_form=true", "export=null"]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        (file := Path(scratch, "tools.py")).write_text(TOOLS)
        logs = bundled_folder("recipes") / "examples/logs.jsonl"
        as_tools = ["env=null", "env.name=tools", f"env.file={file}", f"env.tasks={logs}", "env.answer_form=''"]
        sides = {
            name: stack.enter_context(Runtime(load_recipe("own-agent", [*common, *changes])))
            for name, changes in (("agent", []), ("tools", as_tools))
        }
        for runtime in sides.values():
            rollout(runtime, 1, 1, 0)
        pairs = [
            {name: rollout(runtime, options.tasks, options.group_size, seed) for name, runtime in sides.items()}
            for seed in range(options.pairs)
        ]
    ratios = [pair["agent"]["seconds"] / pair["tools"]["seconds"] for pair in pairs]
    print(json.dumps({"ratio": median(ratios), "ratios": ratios, "pairs": pairs}))


if __name__ == "__main__":
    main()
