"""Attention for one chunk of a prefix tree, which also reads the keys and values of the chunks before it.

No mask over the whole tree is made. Each block of queries has one over the keys that it reads, for all layers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from localrl.models.attention import additive, block_count, grouped_attention
from localrl.models.policy import Policy

IMPLEMENTATION = "localrl_tree"
Cache = dict[int, torch.Tensor]
"""By layer: [key and value, heads, tokens, head width]."""


class TreeAttention:
    """The attention masks of one chunk, and the keys and values of the prefix chunks that it follows."""

    def __init__(
        self, policy: Policy, size: int, ends: NDArray[np.int64] | None, prefixes: Sequence[Cache], keep: bool
    ) -> None:
        """Token j is seen by tokens j up to `ends[j]`, and `prefixes` by all. `keep` saves keys and values."""
        self.prefixes = prefixes
        self.kept: Cache | None = {} if keep else None
        self.before = sum(next(iter(prefix.values())).shape[2] for prefix in prefixes)
        self.blocks: list[tuple[torch.Tensor | slice, torch.Tensor]] = []
        if ends is None and self.before <= size:
            return
        ends = np.concatenate([np.full(self.before, size), np.full(size, size) if ends is None else ends])
        for queries in np.array_split(np.arange(size), block_count(size)):
            read = np.flatnonzero(ends[: self.before + queries[-1] + 1] > queries[0])
            keys, last, rows = (
                torch.as_tensor(part, device=policy.device) for part in (read, ends[read], queries[:, None])
            )
            mask = additive((keys - self.before <= rows) & (rows < last), policy.dtype, policy.heads_a_key)
            self.blocks.append((slice(len(read)) if read[-1] < len(read) else keys, mask[None, None]))


def _attend(
    module: Any,
    query: torch.Tensor,  # [1, heads, tokens, head width]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    localrl_tree: TreeAttention,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    tree, own = localrl_tree, torch.cat([key.to(value.dtype), value])
    if tree.kept is not None:
        tree.kept.setdefault(module.layer_idx, own)  # Gradient checkpointing comes by a second time.
    states = torch.cat([*(prefix[module.layer_idx] for prefix in tree.prefixes), own], dim=2) if tree.prefixes else own
    if tree.blocks:
        outputs = []
        for part, (read, mask) in zip(query.tensor_split(len(tree.blocks), dim=2), tree.blocks, strict=True):
            keys, values = states[:, None, :, read]
            outputs.append(grouped_attention(part, keys, values, mask, scaling).transpose(1, 2))
        return torch.cat(outputs, dim=1), None
    # A single branch needs no mask, once its queries are padded to stand beside their own keys.
    queries = pad(query.to(value.dtype), (0, 0, tree.before, 0))
    if value.dtype == torch.float16:  # GPUs that need it have no flash attention, which alone can share heads.
        states = states.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    output = scaled_dot_product_attention(
        queries, states[:1], states[1:], is_causal=True, scale=scaling, enable_gqa=True
    )
    return output[:, :, tree.before :].transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attend)
