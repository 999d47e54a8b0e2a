"""One real rollout and GRPO update of a model of full size, with random NF4 weights and short episodes.

    python -m benchmarks.full_size CONFIG_FOLDER [KEY=VALUE ...]

For Qwen3-8B it needs 7 GB of disk. The tokenizer is SmolLM2's, and the reward is a hash of the reply, as a random model
wins nothing.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.random_nf4 import write_random_model
from localrl.commands.doctor.tiny import varied_rewards
from localrl.memory_plan.plan import plan_recipe
from localrl.models.policy import Policy
from localrl.models.streamed import text_config
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import resolve
from localrl.rewards.combined import Rewards
from localrl.runtime.loading import Runtime
from localrl.train.grpo.trainer import GrpoTrainer


def main(source: Path, overrides: list[str], folder: Path) -> None:
    write_random_model(text_config(str(source)), folder)
    rewards = varied_rewards(folder)
    raw = {
        "model": {"name": str(folder), "lora_rank": 32, "lora_alpha": 64, "max_length": 512, "token_budget": 512},
        "env": {"name": "household", "max_steps": 2},
        "agent": {"max_reply_tokens": 3, "parallel": 4},
        "grpo": {"tasks_per_step": 1, "group_size": 4, "protect_wins": False, "rewards": rewards},
    }
    recipe = resolve(raw, overrides)
    settings = recipe.grpo or GrpoSettings()
    plan, started = plan_recipe(recipe, 24), time.monotonic()
    with Runtime(recipe) as runtime:
        policy = Policy(recipe.model)
        policy.shares_prefixes = True  # The start-up check is dozens of passes. `sampler_gap` tests these paths too.
        print(f"{plan['parameters']:,} parameters, loaded in {time.monotonic() - started:.0f} s")
        grpo = GrpoTrainer(runtime.actor, settings, Rewards(settings), runtime.experience)
        episodes, metrics = grpo.step(1)
        moved = [bool(weight.any()) for name, weight in policy.parameters().items() if "lora_B" in name]
    print(f"{len(episodes)} episodes of {[episode.token_count for episode in episodes]} tokens, in {policy.dtype}")
    print({key: metrics[key] for key in ("seconds", "packed_tokens", "trained_tokens", "sampler_gap", "grad_norm")})
    print(f"{sum(moved)} of {len(moved)} adapted layers moved, with the {policy.sampler} sampler")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2:], Path(scratch))
