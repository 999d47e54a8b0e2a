"""Estimates GRPO's episodes and hours, from the measured time of a token and the recipe's limits."""

import math
from typing import Any, NamedTuple

from localrl import console
from localrl.errors import RunError
from localrl.isolation import isolated
from localrl.models.devices import pick_device
from localrl.models.source import has_experts
from localrl.recipe.schema import Recipe

_SHARES = {"short": 0.25, "longest": 1.0}
"""How much of each of the recipe's limits an episode uses. Only playing the environment could tell."""
_MOST_MINUTES = {"cuda": 1.5, "cpu": 5.0}
_IMITATION = 0.5
"""The extra training for each episode, if half are won and imitated."""


class TokenSeconds(NamedTuple):
    """The time that one token takes, in a batch of the recipe's size."""

    prefill: float
    decode: float
    training: float


def estimate_night(recipe: Recipe, for_this_machine: bool, measure: bool | None) -> dict[str, Any]:
    """Returns `tokens_per_second` and `estimates`, or else the `reason` that there are none. It never raises for that.

    By default it measures only a GPU that the plan is for. Another process does so, and frees the GPU when it ends.
    """
    grpo, device = recipe.grpo, pick_device().type
    if not grpo:
        return {"reason": "the recipe has no GRPO"}
    if measure is False:
        return {"reason": "measuring is turned off"}
    if not measure and (device != "cuda" or not for_this_machine):
        return {
            "reason": f"the plan is not for this machine. --measure times its {'GPU' if device == 'cuda' else 'CPU'}"
        }
    if grpo.server or recipe.model.backend not in ("auto", "transformers") or has_experts(recipe.model.name):
        return {"reason": "only localrl's own sampler is measured, and no mixture of experts"}
    console.say("Timing a few layers with random weights. --no-measure skips this.")
    batch = min(recipe.agent.parallel, grpo.tasks_per_step * grpo.rollouts_per_task)
    try:
        seconds, shares = isolated(_measure, recipe, batch, quiet=True, minutes=_MOST_MINUTES[device])
    except (RunError, OSError) as error:
        return {"reason": f"measuring failed. {' '.join(str(error).split()).rstrip('.')}"}
    return {
        "device": device,
        "tokens_per_second": {name: round(1 / value, 1) for name, value in seconds._asdict().items()},
        "estimates": {name: estimate(recipe, seconds, shares, share) for name, share in _SHARES.items()},
    }


def _measure(recipe: Recipe, batch: int) -> tuple[TokenSeconds, bool]:
    """Only the measuring process pays for these imports, or fails at them."""
    from localrl.commands.plan.speed import measure_speed

    return measure_speed(recipe, batch)


def estimate(recipe: Recipe, seconds: TokenSeconds, shares_prefixes: bool, share: float) -> dict[str, float]:
    """For episodes that use `share` of the steps, of the context and of each reply that the recipe allows."""
    grpo = recipe.grpo
    assert grpo and recipe.env
    turns, tokens = math.ceil(share * recipe.env.max_steps), math.ceil(share * recipe.model.max_length)
    sampled = min(turns * math.ceil(share * recipe.agent.max_reply_tokens), tokens)
    computed = tokens if shares_prefixes else tokens * (turns + 1) / 2  # Or else each turn repeats those before it.
    is_one_sequence = recipe.agent.preserve_thinking and recipe.harness.window is None
    trained = (tokens if is_one_sequence else computed) * (1 + _IMITATION * bool(grpo.imitation))
    episode = (computed - sampled) * seconds.prefill + sampled * seconds.decode + trained * seconds.training
    episodes = grpo.tasks_per_step * grpo.rollouts_per_task
    step_hours, steps = episodes * episode / 3600, grpo.steps
    if grpo.max_hours:
        steps = max(min(int(grpo.max_hours / step_hours), steps), 1)
    totals = {"steps": steps, "episodes": steps * episodes, "hours": round(steps * step_hours, 2)}
    return {"turns": turns, "tokens": tokens, **totals}
