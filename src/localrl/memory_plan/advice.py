"""Finds the mildest changes that make a recipe fit."""

from collections.abc import Callable
from typing import Any

from localrl.recipe.schema import Recipe
from localrl.recipe.sft import FitSettings

Changes = dict[str, Any]
"""New values by dotted key."""


def changed(recipe: Recipe, changes: Changes) -> Recipe:
    for key, value in changes.items():
        section, name = key.split(".")
        recipe = recipe.model_copy(update={section: getattr(recipe, section).model_copy(update={name: value})})
    return recipe


def sft_stages(recipe: Recipe) -> dict[str, FitSettings]:
    return {stage: fit for stage in ("sft", "verifier", "improve") if (fit := getattr(recipe, stage))}


def advise(recipe: Recipe, fits: Callable[[Recipe], bool]) -> Changes | None:
    """None if nothing would do. From the smallest recipe, it gives back first what costs the most to lose."""
    ladders = _ladders(recipe)
    changes = {key: ladder[-1] for key, ladder in ladders.items()}
    if not fits(changed(recipe, changes)):
        return None
    for key, ladder in ladders.items():
        changes[key] = next(value for value in ladder if fits(changed(recipe, changes | {key: value})))
    changes = {key: value for key, value in changes.items() if value != ladders[key][0]}
    for stage, fit in sft_stages(recipe).items():
        if size := changes.get(f"{stage}.batch_size"):  # An optimizer step keeps its examples.
            changes[f"{stage}.accumulation"] = fit.accumulation * fit.batch_size // size
    if rank := changes.get("model.lora_rank"):  # The adapter keeps its scale.
        changes["model.lora_alpha"] = max(recipe.model.lora_alpha * rank // recipe.model.lora_rank, 1)
    return changes


def _ladders(recipe: Recipe) -> dict[str, list[Any]]:
    """Each setting's values, from the recipe's own down. The first four change what is learned, not just how fast."""
    model = recipe.model
    return {
        "model.max_length": _halves(model.max_length, max(512, 2 * recipe.agent.max_reply_tokens)),
        "model.lora_rank": _halves(model.lora_rank, 8),
        "model.quantization": [model.quantization, "nf4"],
        "model.optimizer": [model.optimizer, "adamw_8bit"],
        "agent.parallel": list(range(recipe.agent.parallel, 0, -1)),
        **{f"{stage}.batch_size": _halves(fit.batch_size, 1) for stage, fit in sft_stages(recipe).items()},
        "model.token_budget": _halves(model.token_budget, 256),
        "model.gradient_checkpointing": [model.gradient_checkpointing, True],
    }


def _halves(value: int, least: int) -> list[int]:
    return [value, *_halves(value // 2, least)] if value // 2 >= least else [value]
