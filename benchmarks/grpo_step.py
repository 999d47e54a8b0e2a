"""Times a GRPO step of localrl and of TRL's GRPOTrainer in turn, for docs/reference/results.md.

    python benchmarks/grpo_step.py --json

Both start from one adapter, on the same tasks, in the same precision and with the same sampling settings. Each step is
taken in a new process, and loading is not timed. No group is flat, so neither side skips any. On a GPU, both sample
with vLLM if it is installed. That has not been run, TRL's settings there are untuned (see --trl), and each
engine's reserved cache counts as memory.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
WORKLOADS = ("single_turn", "household", "long_horizon")
TRL_ON_A_CPU: dict[str, dict[str, Any]] = {
    workload: {
        "per_device_train_batch_size": rows,
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"block_size": 32, "num_blocks": blocks, "max_batch_tokens": 256},
    }
    for workload, rows, blocks in (("single_turn", 2, 288), ("household", 6, 256), ("long_horizon", 1, 192))
}
"""docs/reference/results.md says what has been tried. `--trl` tries others."""


def side(name: str, workload: str, step: int, options: argparse.Namespace) -> dict[str, Any]:
    trl = ({} if torch.cuda.is_available() else TRL_ON_A_CPU[workload]) | json.loads(options.trl)
    overrides = ["model.gradient_checkpointing=false", *options.overrides]
    request = {"side": name, "workload": workload, "step": step, "start": str(options.start.resolve())}
    command = [sys.executable, "-m", "benchmarks.step_side", json.dumps(request | {"overrides": overrides, "trl": trl})]
    figures: dict[str, Any] = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
    print(f"{workload}, {name}, pair {step}: {figures}", file=sys.stderr, flush=True)
    return figures


def compare(workload: str, options: argparse.Namespace) -> dict[str, Any]:
    pairs = [
        (side("localrl", workload, step, options), side("trl", workload, step, options))
        for step in range(1, options.pairs + 1)
    ]
    speedups = [theirs["seconds"]["step"] / ours["seconds"]["step"] for ours, theirs in pairs]
    result = {
        "speedup": median(speedups),
        "speedups": speedups,
        "memory_ratio": median(ours["peak_gib"] / theirs["peak_gib"] for ours, theirs in pairs),
        **{name: summary(runs) for name, runs in zip(("localrl", "trl"), zip(*pairs, strict=True), strict=True)},
    }
    if "flat_groups" in pairs[0][0]:
        skipping = (theirs["seconds"]["step"] / ours["seconds"]["step_skipping_flat"] for ours, theirs in pairs)
        result |= {"speedup_skipping_flat": median(skipping), "flat_groups": [ours["flat_groups"] for ours, _ in pairs]}
    return result


def summary(runs: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    """Medians. The tokens that vLLM computes are not seen."""
    counts = [run["tokens"] for run in runs]
    ratios = [(count["rollout"] + count["update"]) / count["least"] for count in counts]
    return {
        **{
            part: {key: median(run[part][key] for run in runs) for key in runs[0][part]}
            for part in ("seconds", "tokens")
        },
        "tokens_over_least": median(ratios) if all(count["rollout"] for count in counts) else None,
        **{name: median(run[name] for run in runs) for name in ("turns", "peak_gib")},
    }


def hardware() -> str:
    if torch.cuda.is_available():
        return f"GPU: {torch.cuda.get_device_name()}"
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"CPU ratios, which say little of a GPU: {os.cpu_count()} cores of {names[0] if names else platform.machine()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", help="changes to the recipe, for both sides")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument(
        "--start", type=Path, default=Path("runs/step-start"), help="the quickstart's SFT, made if missing"
    )
    parser.add_argument("--trl", default="{}", help="further settings for GRPOConfig, as JSON")
    options = parser.parse_args()
    if not (options.start / "sft/adapter").is_dir():
        stages = ["grpo=null", "eval=null", "export=null", "--out", str(options.start)]
        subprocess.run(
            [sys.executable, "-m", "localrl.cli", "run", "quickstart", *stages], stdout=sys.stderr, check=True
        )
    results = {workload: compare(workload, options) for workload in options.workloads}
    if options.json:
        print(json.dumps({"hardware": hardware(), **results}, indent=2))
        return
    print(hardware())
    for workload, result in results.items():
        print(f"{workload}: speedup {result['speedup']:.2f}, memory_ratio {result['memory_ratio']:.2f}")
        print(*(f"  {name}: {result[name]}" for name in ("localrl", "trl")), sep="\n")


if __name__ == "__main__":
    main()
