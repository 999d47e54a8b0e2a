"""The forward and backward passes over the chunks of a batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import torch

from localrl.errors import RunError
from localrl.models.batch_limits import unless_out_of_memory
from localrl.models.fused_lora import fused_layers
from localrl.models.logprobs import token_logprobs
from localrl.models.packing import Ints, Segment
from localrl.models.policy import Policy
from localrl.models.prefix_chunks import Chunk, separate_chunks, shared_chunks
from localrl.models.tree_attention import IMPLEMENTATION, Cache, TreeAttention

T = TypeVar("T")
Loss = Callable[[Ints, torch.Tensor], torch.Tensor | None]
"""Is given some targets' entries and log-probs, and returns what to take the gradient of, if anything."""


def divide(policy: Policy, sequences: Sequence[Segment], budget: int) -> list[Chunk]:
    if policy.has_own_layers:
        return shared_chunks(sequences, budget)
    return separate_chunks(sequences, budget, policy.shares_prefixes)


def within_memory(policy: Policy, sequences: Sequence[Segment], work: Callable[[list[Chunk]], T]) -> T:
    """Gives `work` smaller and smaller chunks until they fit. Sums over tokens are the same however they are packed."""
    chunks = divide(policy, sequences, policy.limits.tokens)
    while (result := unless_out_of_memory(partial(work, chunks))) is None:
        policy.model.zero_grad()
        policy.limits.lower_tokens(largest := max(chunk.held for chunk in chunks))
        chunks = divide(policy, sequences, policy.limits.tokens)
        if max(chunk.held for chunk in chunks) >= largest:
            raise RunError(
                f"The GPU is out of memory in a pass of {largest} tokens, which cannot be divided. Close other "
                "programs that use it, or set model.gradient_checkpointing=true, and the run resumes. "
                "Or lower model.max_length in a new run."
            )
    return result


def run(policy: Policy, chunks: Sequence[Chunk], temperature: float, loss: Loss, banned: Ints | None = None) -> None:
    attention = policy.attending_with(IMPLEMENTATION) if policy.has_own_layers else nullcontext()
    with policy.training(), attention, fused_layers(policy):
        for chunk in chunks:
            _visit(policy, chunk, temperature, loss, banned, ())


def logprobs_of(
    policy: Policy, chunks: Sequence[Chunk], temperature: float = 1.0, banned: Ints | None = None
) -> torch.Tensor:
    """Of all targets, in the order of their sequences. `banned` has a row for each."""
    result = torch.zeros(sum(len(piece.entries) for chunk in chunks for piece in chunk.walk()), device=policy.device)

    def keep(entries: Ints, logprobs: torch.Tensor) -> None:
        result[torch.as_tensor(entries)] = logprobs.detach()

    run(policy, chunks, temperature, keep, banned)
    return result


def _visit(
    policy: Policy, chunk: Chunk, temperature: float, loss: Loss, banned: Ints | None, prefixes: tuple[Cache, ...]
) -> None:
    """Each branch backpropagates as far as its prefix's keys and values. The prefix then backpropagates for all."""
    pack, tree = chunk.pack, None
    if policy.has_own_layers:
        tree = TreeAttention(policy, pack.ids.size, pack.subtree_ends, prefixes, keep=bool(chunk.branches))
    try:
        bans = None if banned is None else banned[chunk.entries]
        own = loss(chunk.entries, token_logprobs(policy, pack, temperature, tree, bans))
        ends = [(own, torch.ones_like(own))] if own is not None and own.requires_grad else []
        if tree and tree.kept:
            cut = {layer: states.detach().requires_grad_(states.requires_grad) for layer, states in tree.kept.items()}
            for branch in chunk.branches:
                _visit(policy, branch, temperature, loss, banned, (*prefixes, cut))
            ends += [(tree.kept[layer], states.grad) for layer, states in cut.items() if states.grad is not None]
    finally:
        if tree:  # It and a checkpointed graph would keep each other alive, out of the garbage collector's sight.
            tree.kept = None
    if ends:
        torch.autograd.backward([end for end, _ in ends], [gradient for _, gradient in ends])
