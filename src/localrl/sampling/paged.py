"""Attention over a pool of keys and values, in which each token has one slot however many prompts hold it.

The model sees new tokens as one unpadded row. Only attention regroups them, into spans of consecutive tokens that
each read their own path through the pool.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from localrl.models.attention import additive, grouped_attention
from localrl.models.policy import Policy
from localrl.sampling.drafts import LONGEST_DRAFT
from localrl.sampling.prefixes import Slots

_IMPLEMENTATION = "localrl_paged"
SHORT_SPAN = 1 + LONGEST_DRAFT
"""A span up to this length is decoding, and a longer one is prefill."""
_GROWTH = 1.125
"""Where the pool grows, it grows to this much of what is needed, so that it is not copied for every token."""
_MOST_WASTE = 12
"""Short spans read the whole pool under a mask, while that is at most this many times the work of their contexts."""
MOST_GATHERED = {"cpu": 2048, "cuda": 65536}
"""Slots that are copied at once. More would leave a CPU's caches, where a GPU gains from few, large kernels."""


@dataclass(frozen=True)
class TokenSpan:
    """Tokens to compute. `path` has the slots of their whole context, and ends with their own."""

    ids: list[int]
    path: Slots
    outputs: int
    """How many of its last tokens' hidden states are wanted."""


class KVPool:
    """The KV cache of all sequences, in the model's precision, with one slot for each distinct token prefix.

    On a GPU it is allocated once, as CUDA's allocator could not reuse what a growing pool leaves behind. On a CPU it
    grows with use. Only a sequence that is alone longer than `capacity` makes it larger than that.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, torch.Tensor] = {}  # [key and value, heads, slots, head width]

    def compute(self, policy: Policy, spans: Sequence[TokenSpan]) -> torch.Tensor:
        """Stores the spans' keys and values, and returns their outputs in order. A span may follow another."""
        order = sorted(range(len(spans)), key=lambda at: (max(len(spans[at].ids), SHORT_SPAN), len(spans[at].path)))
        ordered = [spans[index] for index in order]
        ends = np.cumsum([len(span.ids) for span in ordered])[np.argsort(order)]
        ids, positions, written, outputs = _upload(
            policy,
            [[token for span in ordered for token in span.ids]],
            [[position for span in ordered for position in range(len(span.path))[-len(span.ids) :]]],
            [slot for span in ordered for slot in span.path[-len(span.ids) :]],
            [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.outputs, end)],
        )
        with policy.attending_with(_IMPLEMENTATION):
            hidden = policy.hidden(ids, position_ids=positions, localrl_plan=_Plan(self, ordered, written, policy))
        return hidden[0, outputs]

    def layer(self, index: int, slots: int, like: torch.Tensor) -> torch.Tensor:
        """A layer's storage, for at least `slots` entries shaped like those of `like`."""
        stored = self._layers.get(index, like[:, :, :0])
        if stored.shape[2] < slots:
            size = int(_GROWTH * slots)
            if slots <= self._capacity:
                size = self._capacity if like.is_cuda else min(size, self._capacity)
            grown = like.new_zeros((*like.shape[:2], size, like.shape[3]))
            grown[:, :, : stored.shape[2]] = stored
            self._layers[index] = stored = grown
        return stored


def _upload(policy: Policy, *parts: Any) -> list[torch.Tensor]:
    """Arrays of integers, in one copy to the device."""
    arrays = [np.asarray(part, dtype=np.int64) for part in parts]
    joined = torch.as_tensor(np.concatenate([array.ravel() for array in arrays]), device=policy.device)
    pieces = joined.split([array.size for array in arrays])
    return [piece.view(array.shape) for piece, array in zip(pieces, arrays, strict=True)]


class _Plan:
    """The indices of one forward pass, which all layers share. The short spans come first."""

    def __init__(self, pool: KVPool, spans: Sequence[TokenSpan], written: torch.Tensor, policy: Policy) -> None:
        self.pool, self.written = pool, written
        self.slots = max(int(np.asarray(span.path).max()) for span in spans) + 1
        count, most = sum(len(span.ids) <= SHORT_SPAN for span in spans), MOST_GATHERED[policy.device.type]
        short, longer = _grouped(spans[:count], most), _grouped(spans[count:], most)
        self.readers: list[tuple[slice, _InPlace | _Gathered]] = []
        start, tokens = 0, sum(len(span.ids) for span in spans[:count])
        if short and tokens * self.slots <= _MOST_WASTE * sum(map(_gathered_slots, short)):
            self.readers.append((slice(tokens), _InPlace(spans[:count], self.slots, policy)))
            start, short = tokens, []
        for group in (*short, *longer):
            stop = start + sum(len(span.ids) for span in group)
            self.readers.append((slice(start, stop), _Gathered(group, policy)))
            start = stop


def _grouped(spans: Sequence[TokenSpan], most: int) -> list[list[TokenSpan]]:
    groups: list[list[TokenSpan]] = []
    longest = 0
    for span in spans:
        longest = max(longest, len(span.path))
        if not groups or (len(groups[-1]) + 1) * longest > most:
            groups.append([])
            longest = len(span.path)
        groups[-1].append(span)
    return groups


def _gathered_slots(spans: Sequence[TokenSpan]) -> int:
    return len(spans) * max(len(span.path) for span in spans)


class _InPlace:
    """Gathers nothing, and reads a shared prefix once for all the replies that follow it."""

    def __init__(self, spans: Sequence[TokenSpan], slots: int, policy: Policy) -> None:
        paths = [
            np.asarray(span.path)[: len(span.path) - back] for span in spans for back in range(len(span.ids))[::-1]
        ]
        visible = np.zeros((len(paths), slots), dtype=np.bool_)
        for row, path in zip(visible, paths, strict=True):
            row[path] = True
        on_device = torch.as_tensor(visible[None, None], device=policy.device)
        self._mask = additive(on_device, policy.dtype, policy.heads_a_key)

    def attend(self, query: torch.Tensor, stored: torch.Tensor, scaling: float | None) -> torch.Tensor:
        """As `grouped_attention`, with one copy fewer: the output goes straight into the order of the tokens."""
        keys, values = stored[:, None, :, : self._mask.shape[-1]]
        _, tokens, width = query.shape
        queries = query.reshape(1, keys.shape[1], -1, width).to(values.dtype)
        output = scaled_dot_product_attention(queries, keys, values, attn_mask=self._mask, scale=scaling)
        return torch.unflatten(output[0], 1, (-1, tokens)).permute(2, 0, 1, 3).contiguous().flatten(1, 2)


class _Gathered:
    """Copies each span's context out of the pool, which costs little beside a span of many tokens."""

    def __init__(self, spans: Sequence[TokenSpan], policy: Policy) -> None:
        new = np.array([len(span.ids) for span in spans])
        total = np.array([len(span.path) for span in spans])
        paths: NDArray[np.int64] = np.zeros((len(spans), total.max()), dtype=np.int64)
        for row, span in zip(paths, spans, strict=True):
            row[: len(span.path)] = span.path
        offsets = np.arange(new.max())
        padded = np.minimum(offsets, new[:, None] - 1)  # Padding repeats a span's last token.
        self._paths, self._queries, self._real, positions = _upload(
            policy,
            paths,  # [spans, context]
            (new.cumsum() - new)[:, None] + padded,  # [spans, longest span]
            np.flatnonzero(offsets < new[:, None]),
            (total - new)[:, None] + padded,
        )
        visible = torch.arange(paths.shape[1], device=policy.device) <= positions[:, None, :, None]
        self._mask = additive(visible, policy.dtype, policy.heads_a_key)

    def attend(self, query: torch.Tensor, stored: torch.Tensor, scaling: float | None) -> torch.Tensor:
        keys, values = stored.index_select(2, self._paths.flatten()).unflatten(2, self._paths.shape).transpose(1, 2)
        if self._queries.shape[1] == 1:  # One token each: nothing is padded.
            return grouped_attention(query.transpose(0, 1)[:, :, None], keys, values, self._mask, scaling)[:, :, 0]
        outputs = grouped_attention(query[:, self._queries].transpose(0, 1), keys, values, self._mask, scaling)
        return outputs.transpose(1, 2).flatten(0, 1)[self._real]


def _attend(
    module: Any,
    query: torch.Tensor,  # [1, heads, tokens, head width]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    localrl_plan: _Plan,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    plan, fresh = localrl_plan, torch.cat([key.to(value.dtype), value])
    stored = plan.pool.layer(module.layer_idx, plan.slots, fresh)
    stored.index_copy_(2, plan.written, fresh)
    outputs = [reader.attend(query[0, :, part], stored, scaling) for part, reader in plan.readers]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
