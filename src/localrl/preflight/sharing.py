"""Proves the fast paths against the plain one, on the user's own model, before they are trusted."""

import sys
from dataclasses import replace

import numpy as np
import torch

from localrl import console
from localrl.errors import InputError
from localrl.models.policy import Policy, Weights
from localrl.records import Tokens
from localrl.sampling.protocol import Decoding, Prompt
from localrl.sampling.shared import SharedSampler
from localrl.train.logprobs import token_logprobs
from localrl.train.packing import Pack, pack, segments

PROBE = "The kettle was on the stove, the keys were in the drawer by the door, and the cat was asleep on the sofa."
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
"""The largest mean gap in log-probs that rounding explains."""


def choose_paths(policy: Policy, probe: list[int]) -> None:
    """Turns prefix sharing on, if the recipe allows it and it gives the plain path's numbers."""
    _require_plain_head(policy, probe)
    if policy.settings.share_prefixes:
        policy.shares_prefixes = True
        with policy.using(_nudged(policy.weights())):
            obstacle = _architecture_obstacle(policy) or _measured_obstacle(policy, probe)
        policy.shares_prefixes = obstacle is None
        if obstacle:
            console.warn(f"Prefixes are not shared, because {obstacle}. The plain path is right, but slower.")


def _nudged(weights: Weights) -> Weights:
    """A new adapter adds nothing, so a path that ignored it would pass."""
    generator = torch.Generator().manual_seed(0)
    return {name: w + 0.01 * torch.randn(w.shape, generator=generator) for name, w in weights.items()}


@torch.no_grad()
def _require_plain_head(policy: Policy, probe: list[int]) -> None:
    ids = torch.tensor([probe], device=policy.device)
    with policy.autocast():
        own = policy.model(input_ids=ids, use_cache=False).logits.float()
    if not torch.allclose(policy.logits(policy.hidden(ids)), own, rtol=0.01, atol=0.01, equal_nan=True):
        raise InputError(f"{policy.settings.name} rescales or caps its logits, which localrl does not support.")


def _architecture_obstacle(policy: Policy) -> str | None:
    """Finds what a short probe could not: a sliding window shows only beyond its length."""
    config = policy.decoder.config
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = set(getattr(config, "layer_types", None) or [usual]) - {"full_attention"}
    return f"the model has {min(kinds).replace('_', ' ')} layers" if kinds else None


def _measured_obstacle(policy: Policy, probe: list[int]) -> str | None:
    # Long enough, as a tree, for attention to work in blocks.
    prompts = [probe * 6, probe + probe[::-1] * 5, probe[: len(probe) // 2]]
    try:
        samples = SharedSampler(policy).sample([Prompt(ids, 0) for ids in prompts], Decoding(1.0, 6, frozenset()))
    except (TypeError, AttributeError):
        return "the model's attention cannot be replaced"
    sequences = [segments([Tokens(0, ids, sample.ids)])[0] for ids, sample in zip(prompts, samples, strict=True)]
    (tree,) = pack(sequences, sys.maxsize, share=True)
    # In train mode and with gradients on, as that is when some loaders drop the mask.
    with policy.training():
        flat = [token_logprobs(policy, next(pack([sequences[i]], 1, share=False))).detach() for i in tree.members]
        shared = token_logprobs(policy, tree).detach()
        leaks = _leaks(policy, tree, shared, len(flat[-1]))
    sampled = shared.new_tensor([value for index in tree.members for value in samples[index].logprobs])
    if leaks:
        return "the branches of a prefix tree see each other"
    for name, values in (("a prefix tree", shared), ("the cached sampler", sampled)):
        gap = (values - torch.cat(flat)).abs().mean().item()
        if not gap <= _TOLERANCE[policy.dtype]:
            return f"the log-probs of {name} are off by {gap:.2g}"
    return None


def _leaks(policy: Policy, tree: Pack, before: torch.Tensor, last_targets: int) -> bool:
    """Whether changing the other branches moves the last one. The shapes stay, so rounding cannot hide a leak."""
    assert tree.subtree_ends is not None
    altered = np.where(tree.subtree_ends < len(tree.subtree_ends), tree.ids[0, 0], tree.ids)
    after = token_logprobs(policy, replace(tree, ids=altered)).detach()
    return not torch.allclose(before[-last_targets:], after[-last_targets:], atol=1e-4)
