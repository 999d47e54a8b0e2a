"""Takes one measured step, of localrl or of TRL, in a process of its own. `grpo_step.py` starts it."""

import json
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.step_meter import Meter
from benchmarks.step_workloads import recipe_of
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import resolve
from localrl.records import Group
from localrl.rewards.combined import Rewards
from localrl.runtime.loading import Runtime
from localrl.train.grpo.rollouts import Rollouts
from localrl.train.grpo.update import Updater


def our_step(runtime: Runtime, step: int, with_real_rewards: bool) -> dict[str, Any]:
    """The start-up check has warmed it up."""
    recipe, policy = runtime.recipe, runtime.policy
    settings = recipe.grpo or GrpoSettings()
    updater, meter, size = Updater(policy, settings), Meter(policy.model), settings.group_size
    meter.start()
    with closing(Rollouts(runtime.actor, settings)) as rollouts, meter.phase("rollout"):
        episodes = [runner.episode for runner in rollouts.take(step, runtime.experience)]
    groups: Sequence[Group] = [episodes[start : start + size] for start in range(0, len(episodes), size)]
    for index, episode in enumerate(episodes):
        episode.rewards = {"never flat": index**2}
    with meter.phase("update"):
        assert not updater.update(groups, step)["flat_groups"]
    result = meter.result(episodes, meter.seconds["rollout"] + meter.seconds["update"])
    if with_real_rewards:
        for episode in episodes:
            episode.rewards = {}
        with meter.phase("skipping"):
            result["flat_groups"] = updater.update(Rewards(settings).score(groups, step), step)["flat_groups"]
        result["seconds"]["step_skipping_flat"] = meter.seconds["rollout"] + meter.seconds["skipping"]
    return result


def measure(
    side: str, workload: str, step: int, start: str, overrides: list[str], trl: dict[str, Any]
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        recipe = resolve(recipe_of(workload, Path(start), Path(scratch)), overrides)
        with Runtime(recipe) as runtime:
            if side == "localrl":
                return our_step(runtime, step, with_real_rewards=workload == "household")
            from benchmarks.step_trl import trl_step

            return trl_step(runtime, step, trl)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        figures = measure(**json.loads(sys.argv[1]))
    print(json.dumps(figures))
