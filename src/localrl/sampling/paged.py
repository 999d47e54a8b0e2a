"""Attention over a pool of keys and values, in which each token has one slot however many prompts hold it.

The model sees new tokens as one unpadded row. Only attention regroups them, into spans of consecutive tokens that
each read their own path through the pool.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from localrl.models.attention import additive, grouped_attention
from localrl.models.policy import Policy
from localrl.sampling.prefixes import Slots

_IMPLEMENTATION = "localrl_paged"
GROWTH = 1.125
"""The pool grows to this much of what is needed, so that it is not copied for every token."""
_MOST_WASTE = 12
"""Single tokens read the whole pool under a mask, while it is at most this many times as long as their contexts."""
_MOST_GATHERED_ON_A_CPU = 2048
"""Slots that are copied at once. More would leave its caches, where a GPU gains from few, large kernels."""


@dataclass(frozen=True)
class TokenSpan:
    """Tokens to compute. `path` has the slots of their whole context, and ends with their own."""

    ids: list[int]
    path: Slots


class KVPool:
    """The KV cache of all sequences, with one slot for each distinct token prefix."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._layers: dict[int, torch.Tensor] = {}  # [key and value, heads, slots, head width]

    def compute(self, spans: Sequence[TokenSpan]) -> torch.Tensor:
        """Stores the spans' keys and values, and returns each one's last hidden state. A span may follow another."""
        policy = self._policy
        order = sorted(range(len(spans)), key=lambda index: (len(spans[index].ids), len(spans[index].path)))
        spans = [spans[index] for index in order]
        ids = torch.tensor([[token for span in spans for token in span.ids]], device=policy.device)
        positions = torch.tensor(
            [[p for span in spans for p in range(len(span.path))[-len(span.ids) :]]], device=policy.device
        )
        with policy.attending_with(_IMPLEMENTATION):
            hidden = policy.hidden(ids, position_ids=positions, localrl_plan=_Plan(self, spans, policy))
        ends = np.cumsum([len(span.ids) for span in spans]) - 1
        return hidden[0, ends[np.argsort(order)].tolist()]

    def layer(self, index: int, slots: int, like: torch.Tensor) -> torch.Tensor:
        """A layer's storage, grown to hold `slots` entries shaped like those of `like`."""
        stored = self._layers.get(index, like[:, :, :0])
        if stored.shape[2] < slots:
            grown = like.new_zeros((*like.shape[:2], int(GROWTH * slots), like.shape[3]))
            grown[:, :, : stored.shape[2]] = stored
            self._layers[index] = stored = grown
        return stored


class _Plan:
    """The indices of one forward pass, which all layers share. The spans are in order of length."""

    def __init__(self, pool: KVPool, spans: Sequence[TokenSpan], policy: Policy) -> None:
        self.pool = pool
        self.slots = max(int(np.asarray(span.path).max()) for span in spans) + 1
        self.written = torch.tensor(
            [slot for span in spans for slot in span.path[-len(span.ids) :]], device=policy.device
        )
        count = sum(len(span.ids) == 1 for span in spans)
        most = _MOST_GATHERED_ON_A_CPU if policy.device.type == "cpu" else math.inf
        single, longer = _grouped(spans[:count], most), _grouped(spans[count:], most)
        self.readers: list[tuple[slice, _InPlace | _Gathered]] = []
        start = 0
        if single and count * self.slots <= _MOST_WASTE * sum(map(_gathered_slots, single)):
            self.readers.append((slice(count), _InPlace(spans[:count], self.slots, policy)))
            start, single = count, []
        for group in (*single, *longer):
            stop = start + sum(len(span.ids) for span in group)
            self.readers.append((slice(start, stop), _Gathered(group, policy)))
            start = stop


def _grouped(spans: Sequence[TokenSpan], most: float) -> list[list[TokenSpan]]:
    groups: list[list[TokenSpan]] = []
    for span in spans:
        if not groups or _gathered_slots([*groups[-1], span]) > most:
            groups.append([])
        groups[-1].append(span)
    return groups


def _gathered_slots(spans: Sequence[TokenSpan]) -> int:
    return len(spans) * max(len(span.path) for span in spans)


class _InPlace:
    """Gathers nothing, and reads a shared prefix once for all the replies that follow it."""

    def __init__(self, spans: Sequence[TokenSpan], slots: int, policy: Policy) -> None:
        visible = np.zeros((len(spans), slots), dtype=np.bool_)
        for row, span in zip(visible, spans, strict=True):
            row[np.asarray(span.path)] = True
        self._mask = additive(torch.as_tensor(visible, device=policy.device), policy.dtype)

    def attend(self, query: torch.Tensor, stored: torch.Tensor, scaling: float) -> torch.Tensor:
        """Not SDPA, whose masked kernels would give each head's whole pool to one block of threads."""
        keys, values = stored[0, :, : self._mask.shape[1]], stored[1, :, : self._mask.shape[1]]
        heads, tokens, width = query.shape
        with torch.autocast(query.device.type, enabled=False):  # Scores can be too large for 16 bits.
            scores = (query.float() * scaling).reshape(len(keys), -1, width) @ keys.float().mT
        scores.view(heads, tokens, -1).add_(self._mask)
        return (scores.softmax(-1).to(values.dtype) @ values).view(heads, tokens, -1).transpose(0, 1)


class _Gathered:
    """Copies each span's context out of the pool, which costs little beside a span of many tokens."""

    def __init__(self, spans: Sequence[TokenSpan], policy: Policy) -> None:
        new = np.array([len(span.ids) for span in spans])
        total = np.array([len(span.path) for span in spans])
        paths = np.zeros((len(spans), total.max()), dtype=np.int64)
        for row, span in zip(paths, spans, strict=True):
            row[: len(span.path)] = span.path
        offsets = np.arange(new.max())
        padded = np.minimum(offsets, new[:, None] - 1)  # Padding repeats a span's last token.

        def on_device(array: Any) -> torch.Tensor:
            return torch.as_tensor(array, device=policy.device)

        self._paths = on_device(paths)  # [spans, context]
        self._queries = on_device((new.cumsum() - new)[:, None] + padded)  # [spans, longest span]
        self._real = on_device(np.flatnonzero(offsets < new[:, None]))
        positions = on_device((total - new)[:, None] + padded)
        visible = torch.arange(paths.shape[1], device=policy.device) <= positions[:, None, :, None]
        self._mask = additive(visible, policy.dtype, policy.heads_a_key)

    def attend(self, query: torch.Tensor, stored: torch.Tensor, scaling: float) -> torch.Tensor:
        keys, values = stored.index_select(2, self._paths.flatten()).unflatten(2, self._paths.shape).transpose(1, 2)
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
    scaling = scaling or query.shape[-1] ** -0.5
    return torch.cat([reader.attend(query[0, :, part], stored, scaling) for part, reader in plan.readers])[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
