"""SDPA that skips the empty parts of a prefix tree's mask. Given any other mask, it is transformers' own SDPA."""

from functools import lru_cache
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "localrl_sdpa"
_SMALLEST_BLOCK = 128
_MASK_ALIGNMENT = 16
"""On a GPU, SDPA copies a mask in every layer unless its rows start at multiples of 8 elements, or in places 16."""
_MOST_BLOCKS = 8
"""Each block keeps a copy of the keys that it reads until the backward pass, so their number is bounded."""


def additive(visible: torch.Tensor, dtype: torch.dtype, heads_a_key: int = 1) -> torch.Tensor:
    """A mask as `grouped_attention` takes it. Given a boolean one, SDPA would make and keep this in every layer."""
    *outer, queries, keys = visible.shape
    shape = (*outer, heads_a_key if queries > 1 else 1, queries, keys + -keys % _MASK_ALIGNMENT)
    mask = visible.new_full(shape, -torch.inf, dtype=dtype)
    mask[..., :keys].masked_fill_(visible.unsqueeze(-3), 0)
    return mask.flatten(-3, -2)[..., :keys]


def block_count(tokens: int) -> int:
    return min(max(tokens // _SMALLEST_BLOCK, 1), _MOST_BLOCKS)


def grouped_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scaling: float | None
) -> torch.Tensor:
    """Masked attention over [rows, heads, tokens, head width].

    Query heads that share a key head are laid along the token axis, so that keys need no repeating.
    """
    rows, heads, tokens, width = query.shape
    queries = query.reshape(rows, key.shape[1], -1, width).to(value.dtype)
    output = scaled_dot_product_attention(queries, key.to(value.dtype), value, attn_mask=mask, scale=scaling)
    return output.reshape(rows, heads, tokens, -1)


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> Any:
    if mask is None and value.dtype == torch.float16:
        # GPUs that need float16 have no flash attention, and SDPA's other way with shared heads holds every score.
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    if mask is None or len(mask) > 1 or mask.dtype != torch.bool or query.shape[2] <= _SMALLEST_BLOCK:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    blocks = _blocks(mask, value.dtype, query.shape[1] // key.shape[1])
    outputs = [
        grouped_attention(part, key.index_select(2, read), value.index_select(2, read), visible, options.get("scaling"))
        for part, (read, visible) in zip(query.tensor_split(len(blocks), dim=2), blocks, strict=True)
    ]
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


@lru_cache(maxsize=1)  # Tensors hash by identity, and every layer is given the same one.
def _blocks(mask: torch.Tensor, dtype: torch.dtype, heads_a_key: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For each block of queries: the keys that any of them reads, and the mask over those keys."""
    parts = mask.tensor_split(block_count(mask.shape[2]), dim=2)
    reads = [part[0, 0].any(dim=0).nonzero()[:, 0] for part in parts]
    return [(read, additive(part[..., read], dtype, heads_a_key)) for part, read in zip(parts, reads, strict=True)]


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
