"""Runs the quickstart and its controls, and prints the figures of docs/reference/results.md.

    python benchmarks/quickstart.py runs/benchmark

It takes about an hour on 2 cores, and resumes. Time and memory are reported only for runs that it did whole.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import localrl
from localrl.evaluation.intervals import paired_difference
from localrl.runs.logs import read_episodes

SEEDS = (0, 1, 2)


def run(folder: Path, *overrides: str) -> dict[str, Any]:
    """Runs in a process of its own, whose peak memory is then known. Returns the scores by model."""
    whole, started = not folder.exists(), time.monotonic()
    command = [sys.executable, "-m", "localrl.cli", "run", "quickstart", *overrides, "--out", str(folder)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(f"The run in {folder} failed.")
    if whole:
        print(f"{folder.name}: {(time.monotonic() - started) / 60:.1f} minutes, {usage.ru_maxrss / 2**20:.2f} GiB")
    scores: dict[str, Any] = json.loads((folder / "summary.json").read_text())["eval"]
    for model, score in scores.items():
        show(f"{folder.name}, {model}", score)
        free = [e for e in read_episodes(folder / f"episodes/eval-{model}.jsonl") if e.task.needed_calls == 0]
        print(
            f"{folder.name}, {model}: calls in {sum(e.harness_calls > 0 for e in free)} of {len(free)} that need none"
        )
    return scores


def show(title: str, score: dict[str, Any]) -> None:
    for split, figures in score["splits"].items():
        low, high = figures["interval"]
        needed = "" if figures["needed_calls"] is None else f" ({figures['needed_calls']:.2f} needed)"
        print(
            f"{title}, {figures['episodes']} {split}: {figures['success']:.1%} ({low:.1%} to {high:.1%}), "
            f"{figures['harness_calls']:.2f} calls{needed}, {figures['tokens']:.0f} tokens",
            flush=True,
        )


def compare(title: str, first: dict[str, Any], second: dict[str, Any]) -> None:
    wins = ([int(outcome) for outcome in score["splits"]["seen"]["outcomes"]] for score in (first, second))
    print("{}, paired on seen tasks: {:+.1%} ({:+.1%} to {:+.1%})".format(title, *paired_difference(*wins)), flush=True)


def main(root: Path) -> None:
    trained = {seed: run(root / f"seed-{seed}", f"seed={seed}") for seed in SEEDS}
    for seed, scores in trained.items():
        overrides = ["eval.models=[grpo]", "eval.tasks.unseen=0", "eval.empty_experience=true"]
        emptied = localrl.evaluate(root / f"seed-{seed}", overrides)["grpo"]
        show(f"seed-{seed}, grpo with experience emptied", emptied)
        compare(f"seed-{seed}, emptied minus grpo", emptied, scores["grpo"])
        compare(f"seed-{seed}, grpo minus sft", scores["grpo"], scores["sft"])

    sft = root / "seed-0/sft"
    same_sft = ["sft=null", f"model.adapter={sft / 'adapter'}", f"harness.experience_file={sft / 'experience.json'}"]
    run(root / "free-calls", *same_sft, "grpo.rewards.harness_cost.price=0", "eval.models=[grpo]", "export=null")
    without = run(root / "harness-off", "harness.mode=off", "eval.models=[sft,grpo]", "export=null")
    compare("harness-off minus seed-0, grpo", without["grpo"], trained[0]["grpo"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
