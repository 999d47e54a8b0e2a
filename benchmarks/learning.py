"""Success and calls against episodes played, for plain GRPO and for localrl's default.

    python -m benchmarks.learning [--tasks household routing] [--seeds 0 1 2] [--json]
    python -m benchmarks.learning --rates 1e-4 2e-4 4e-4 --seeds 0     # tunes, on validation tasks
    python -m benchmarks.learning --tasks household --prices 0 0.05 0.25 1 --seeds 0

All runs of a task start from one SFT adapter. Each is saved in `--out` as it ends, and is not played again.
"""

import argparse
import json
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import localrl
from localrl.evaluation.scores import eval_job
from localrl.files import fingerprint
from localrl.harness.experience import Experience
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import load_recipe
from localrl.rewards.combined import Rewards
from localrl.runs.folder import RunFolder
from localrl.runtime.loading import Runtime, load_experience
from localrl.train.grpo.trainer import GrpoTrainer

TASKS = Path(__file__).with_name("learning_tasks")
METHODS = {"plain": ["grpo.hindsight=false", "grpo.imitation=0"], "default": []}
RATES = {"household": {"plain": 1e-4, "default": 1.5e-4}, "routing": {"plain": 3e-4, "default": 3e-4}}
"""Each method's best on validation tasks, with seed 0."""
POINTS = 4
"""Scorings in a run, after that of the SFT adapter."""

Curve = list[dict[str, float]]


def curve(task: str, overrides: Sequence[str], split: str, out: Path, points: int = POINTS) -> Curve:
    """One run. A point's `seconds` are this process's CPU time, less scoring."""
    saved = out / task / f"{fingerprint(overrides, split, points)}.json"
    if not saved.is_file():
        played = _train(task, overrides, split, _sft(task, out), points)
        saved.write_text(json.dumps({"overrides": overrides, "split": split, "curve": played}))
    return list(json.loads(saved.read_text())["curve"])


def _sft(task: str, out: Path) -> RunFolder:
    if not (folder := RunFolder(out / task / "sft")).trained_stages():
        localrl.run(TASKS / f"{task}.yaml", ["grpo=null", "eval=null"], out=folder.path)
    return folder


def _train(task: str, overrides: Sequence[str], split: str, sft: RunFolder, points: int) -> Curve:
    recipe = load_recipe(TASKS / f"{task}.yaml", overrides)
    with Runtime(recipe) as runtime:
        settings = recipe.grpo or GrpoSettings()
        runtime.policy.load(sft.adapter("sft"))
        rewards, experience = Rewards(settings), load_experience(sft, runtime.experience)
        grpo = GrpoTrainer(runtime.actor, settings, rewards, experience)
        if not (start := sft.path.with_name(f"start-{split}.json")).is_file():
            start.write_text(json.dumps(_score(runtime, experience, split)))
        result, episodes, seconds = [{"episodes": 0, "seconds": 0.0, **json.loads(start.read_text())}], 0, 0.0
        with closing(grpo):
            for step in range(1, settings.steps + 1):
                started = time.process_time()
                episodes += len(grpo.step(step)[0])
                seconds += time.process_time() - started
                if step % (settings.steps // points) == 0:
                    result.append({"episodes": episodes, "seconds": seconds, **_score(runtime, grpo.experience, split)})
    return result


def _score(runtime: Runtime, experience: Experience, split: str) -> dict[str, float]:
    tasks = runtime.engine.spec.env.tasks(split)[: (runtime.recipe.eval or EvalSettings()).tasks["seen"]]
    agent = runtime.actor.agent(temperature=0.0)
    played = runtime.engine.play([eval_job(task, 0) for task in tasks], agent, experience)
    return {"success": fmean(e.won for e in played), "calls": fmean(e.harness_calls for e in played)}


def mean_curve(curves: Sequence[Curve]) -> Curve:
    return [{name: fmean(one[name] for one in points) for name in points[0]} for points in zip(*curves, strict=True)]


def episodes_to_reach(points: Curve, success: float) -> float | None:
    """At the first scoring that is as good, with no interpolation."""
    return next((point["episodes"] for point in points if point["success"] >= success), None)


def measure(task: str, options: argparse.Namespace) -> dict[str, Any]:
    rates, split, points = RATES[task], "seen", POINTS
    variants = {name: [*own, f"grpo.learning_rate={rates[name]}"] for name, own in METHODS.items()}
    if options.rates:
        tried = [(name, rate) for name in METHODS for rate in options.rates]
        variants = {f"{name} at {rate:g}": [*METHODS[name], f"grpo.learning_rate={rate}"] for name, rate in tried}
        split, points = "validation", 2
    elif options.prices:
        default, key = variants["default"], "grpo.rewards.harness_cost.price"
        variants, points = {f"price {price:g}": [*default, f"{key}={price}"] for price in options.prices}, 1
    result: dict[str, Any] = {}
    for name, overrides in variants.items():
        runs = [curve(task, [*overrides, f"seed={seed}"], split, options.out, points) for seed in options.seeds]
        result[name] = {"mean": mean_curve(runs), "seeds": dict(zip(options.seeds, runs, strict=True))}
    if "plain" in result:
        final = result["plain"]["mean"][-1]["success"]
        result["default"]["episodes_to_match_plain"] = episodes_to_reach(result["default"]["mean"], final)
    return result


def show(task: str, result: dict[str, Any]) -> None:
    episodes = [f"{point['episodes']:.0f}" for point in next(iter(result.values()))["mean"]]
    print(f"\n| {task}: success, calls after episodes | {' | '.join(episodes)} | last, by seed | CPU seconds |")
    print("|---" * (len(episodes) + 3) + "|")
    for name, found in result.items():
        cells = [f"{point['success']:.0%}, {point['calls']:.2f}" for point in found["mean"]]
        seeds = ", ".join(f"{run[-1]['success']:.0%}" for run in found["seeds"].values())
        print(f"| {name} | {' | '.join(cells)} | {seeds} | {found['mean'][-1]['seconds']:.0f} |")
    if "plain" in result:
        needed = result["default"]["episodes_to_match_plain"]
        when = "never" if needed is None else f"after {needed:.0f} of {episodes[-1]} episodes"
        print(f"\nThe default reaches plain GRPO's final success: {when}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=list(RATES), default=list(RATES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    sweep = parser.add_mutually_exclusive_group()
    sweep.add_argument("--rates", nargs="+", type=float, help="try these learning rates, on validation tasks")
    sweep.add_argument("--prices", nargs="+", type=float, help="try these prices of a call, with the default")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = {task: measure(task, options) for task in options.tasks}
    if options.json:
        print(json.dumps(results, indent=2))
    for task, result in () if options.json else results.items():
        show(task, result)


if __name__ == "__main__":
    main()
