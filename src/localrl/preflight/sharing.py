"""Proves the fast paths against the plain one, on the user's own model, before they are trusted."""

import sys
from dataclasses import replace

import numpy as np
import torch

from localrl import console
from localrl.errors import InputError, RunError
from localrl.models.logprobs import token_logprobs
from localrl.models.packing import Pack, pack, segments
from localrl.models.passes import divide, logprobs_of, run
from localrl.models.policy import Policy
from localrl.models.source import sharing_obstacle
from localrl.preflight.agreement import nudged, sampler_obstacle
from localrl.records import Tokens

PROBE = "The kettle was on the stove, the keys were in the drawer by the door, and the cat was asleep on the sofa."
GRADIENT_ROUNDING = {True: 0.01, False: 0.3}
"""The relative error that rounding explains, in float32 and otherwise."""


def choose_paths(policy: Policy, probe: list[int]) -> None:
    """Turns prefix sharing on, if the recipe allows it and it gives the plain path's numbers.

    It raises where the sampler that is left cannot be trained from.
    """
    _require_plain_head(policy, probe)
    if policy.settings.share_prefixes:
        policy.shares_prefixes = True
        obstacle = (
            sharing_obstacle(policy.decoder.config, policy.settings.max_length)
            or _tree_obstacle(policy, probe)
            or _gradient_obstacle(policy, probe)
            or _cache_obstacle(policy, probe)
        )
        policy.shares_prefixes = obstacle is None
        if obstacle:
            console.warn(f"Prefixes are not shared, because {obstacle}. The plain path is right, but slower.")
    if policy.sampler != "shared" and policy.parameters() and (obstacle := sampler_obstacle(policy, probe)):
        raise RunError(f"In the start-up check, {obstacle}.")


@torch.no_grad()
def _require_plain_head(policy: Policy, probe: list[int]) -> None:
    ids = torch.tensor([probe], device=policy.device)
    with policy.autocast():
        own = policy.model(input_ids=ids, use_cache=False).logits.float()
    if not torch.allclose(policy.logits(policy.hidden(ids)), own, rtol=0.01, atol=0.01, equal_nan=True):
        raise InputError(
            f"{policy.settings.name} rescales its logits in a way of its own, which localrl does not support."
        )


def _cache_obstacle(policy: Policy, probe: list[int]) -> str | None:
    try:
        return sampler_obstacle(policy, probe) if policy.sampler == "shared" else None
    except (TypeError, AttributeError):
        return "the model's attention cannot be replaced"


def _tree_obstacle(policy: Policy, probe: list[int]) -> str | None:
    # Long enough, as a tree, for attention to work in blocks.
    prompts = [probe * 6, probe * 2 + probe[::-1] * 4, probe[: len(probe) // 2]]
    sequences = [segments([Tokens(0, ids, probe[::-3])])[0] for ids in prompts]
    (tree,) = pack(sequences, sys.maxsize, share=True)
    # In train mode and with gradients on, as that is when some loaders drop the mask.
    with policy.using(nudged(policy.weights())), policy.training():
        flat = [token_logprobs(policy, next(pack([sequences[i]], 1, share=False))).detach() for i in tree.members]
        shared = token_logprobs(policy, tree).detach()
        if _leaks(policy, tree, shared, len(flat[-1])):
            return "the branches of a prefix tree see each other"
        try:  # With no budget, the first two sequences follow a shared prefix chunk.
            in_parts = logprobs_of(policy, divide(policy, [sequences[i] for i in tree.members], 0))
        except (TypeError, AttributeError):
            return "the model's attention cannot be replaced"
    gap = max((found - torch.cat(flat)).abs().mean().item() for found in (shared, in_parts))
    return None if gap <= policy.rounding else f"the log-probs of a prefix tree are off by {gap:.2g}"


def _gradient_obstacle(policy: Policy, probe: list[int]) -> str | None:
    """Prefix chunks and fused LoRA layers have their own backward passes, which log-probs do not test."""
    parameters = list(policy.parameters().values())
    if not policy.has_own_layers or not parameters:
        return None
    sequences = [segments([Tokens(0, probe + probe[:4], reply)])[0] for reply in (probe[:12], probe[:-13:-1])]

    def taken() -> torch.Tensor:
        found = torch.cat([parameter.grad.flatten().cpu() for parameter in parameters if parameter.grad is not None])
        policy.model.zero_grad()
        return found

    with policy.using(nudged(policy.weights())):
        with policy.training():
            token_logprobs(policy, next(pack(sequences, sys.maxsize, share=False))).mean().backward()
        plain, count = taken(), sum(len(sequence.trained) for sequence in sequences)
        run(policy, divide(policy, sequences, 0), 1.0, lambda _, logprobs: logprobs.sum() / count)
        error = ((taken() - plain).norm() / plain.norm()).item()
    allowed = GRADIENT_ROUNDING[policy.dtype == torch.float32]
    return f"the gradient of a prefix tree is off by {error:.0%}" if error > allowed else None


def _leaks(policy: Policy, tree: Pack, before: torch.Tensor, last_targets: int) -> bool:
    """Whether changing the other branches moves the last one. The shapes stay, so rounding cannot hide a leak."""
    assert tree.subtree_ends is not None
    altered = np.where(tree.subtree_ends < len(tree.subtree_ends), tree.ids[0, 0], tree.ids)
    after = token_logprobs(policy, replace(tree, ids=altered)).detach()
    return not torch.allclose(before[-last_targets:], after[-last_targets:], atol=1e-4)
