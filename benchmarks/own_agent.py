"""Trains the example agent, counts its needless searches, and runs the same file against the export in Ollama.

    python -m benchmarks.own_agent runs/own-agent --seeds 0 1

A run that is already in FOLDER/seed-N is continued. The Ollama is one of its own.
"""

import argparse
import json
import runpy
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from sys import stderr
from typing import Any

import localrl
from localrl.export.ollama.server import private_ollama
from localrl.recipe.lookup import bundled_folder
from localrl.records import Task
from localrl.runs.logs import read_episodes

NEEDS_NO_SEARCH = "price given"


def figures(played: list[tuple[Task, bool, int]]) -> dict[str, int]:
    """From each task, whether it was won, and its searches."""
    needless = [searches for task, _, searches in played if task.kind == NEEDS_NO_SEARCH]
    return {
        "tasks": len(played),
        "won": sum(won for _, won, _ in played),
        "need_no_search": len(needless),
        "searched_anyway": sum(map(bool, needless)),
    }


def in_ollama(run: Path, tasks: list[Task]) -> dict[str, int]:
    rollout = runpy.run_path(str(bundled_folder("recipes") / "examples/agent.py"))["rollout"]
    search, searches, played = rollout.__globals__["search"], list[Any](), []

    def counted(item: Any) -> Any:
        searches.append(item)
        return search(item)

    rollout.__globals__["search"] = counted
    with tempfile.TemporaryDirectory() as scratch, private_ollama(Path(scratch)) as ollama:
        ollama.create("support", run / "export/ollama/Modelfile")
        for task in tasks:
            searches.clear()
            answer = rollout(task.row, f"{ollama.address}/v1", "none", "support")
            played.append((task, answer.strip() == task.row["answer"], len(searches)))
    return figures(played)


def measure(run: Path, seed: int) -> dict[str, dict[str, int]]:
    localrl.run("own-agent", [f"seed={seed}"], out=run)
    result = {}
    for model in ("base", "sft", "grpo"):
        episodes = list(read_episodes(run / f"episodes/eval-{model}.jsonl"))
        result[model] = figures([(one.task, one.won, sum(len(t.tool_calls) for t in one.turns)) for one in episodes])
    return result | {"ollama": in_ollama(run, [episode.task for episode in episodes])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    for seed in options.seeds:
        with redirect_stdout(stderr):
            result = measure(options.folder / f"seed-{seed}", seed)
        print(json.dumps({"seed": seed, **result}), flush=True)


if __name__ == "__main__":
    main()
