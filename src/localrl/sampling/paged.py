"""Attention over a pool of keys and values, in which each token has one slot however many prompts hold it.

The model sees new tokens as one unpadded row. Only attention regroups them, into runs of consecutive tokens that
each read their own path through the pool.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from localrl.models.attention import grouped_attention
from localrl.models.policy import Policy

_IMPLEMENTATION = "localrl_paged"
GROWTH = 1.125
"""The pool grows to this much of what is needed, so that it is not copied for every token."""


@dataclass(frozen=True)
class Run:
    """Tokens to compute. `path` has the slots of their whole context, and ends with their own."""

    ids: list[int]
    path: list[int]


class Pool:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._layers: dict[int, torch.Tensor] = {}  # [slots, key and value, heads, head width]

    def compute(self, runs: Sequence[Run]) -> torch.Tensor:
        """Stores the runs' keys and values, and returns each one's last hidden state. A run may follow another."""
        policy = self._policy
        plan = _Plan(self, runs, policy.device)
        ids = torch.tensor([[token for run in runs for token in run.ids]], device=policy.device)
        with policy.attending_with(_IMPLEMENTATION):
            hidden = policy.hidden(ids, position_ids=plan.positions[None], localrl_plan=plan)
        return hidden[0, plan.ends]

    def layer(self, index: int, slots: int, like: torch.Tensor) -> torch.Tensor:
        """A layer's storage, grown to hold `slots` entries shaped like those of `like`."""
        stored = self._layers.get(index, like[:0])
        if len(stored) < slots:
            grown = like.new_zeros((int(GROWTH * slots), *like.shape[1:]))
            grown[: len(stored)] = stored
            self._layers[index] = stored = grown
        return stored


class _Plan:
    """The indices of one forward pass, which all layers share."""

    def __init__(self, pool: Pool, runs: Sequence[Run], device: torch.device) -> None:
        new = np.array([len(run.ids) for run in runs])
        total = np.array([len(run.path) for run in runs])
        paths = np.zeros((len(runs), total.max()), dtype=np.int64)
        for row, run in enumerate(runs):
            paths[row, : len(run.path)] = run.path
        offsets = np.arange(new.max())
        real = offsets < new[:, None]
        padded = np.minimum(offsets, new[:, None] - 1)  # Padding repeats a run's last token.
        positions = (total - new)[:, None] + padded

        def on_device(array: Any) -> torch.Tensor:
            return torch.as_tensor(array, device=device)

        self.pool = pool
        self.slots = int(paths.max()) + 1
        self.paths = on_device(paths)  # [runs, context]
        self.queries = on_device((new.cumsum() - new)[:, None] + padded)  # [runs, longest run]
        self.real = on_device(np.flatnonzero(real))
        self.positions = on_device(positions[real])
        self.written = on_device(np.take_along_axis(paths, positions, axis=1)[real])
        self.ends = on_device(new.cumsum() - 1)
        self.visible = torch.arange(paths.shape[1], device=device) <= on_device(positions)[:, None, :, None]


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
    plan = localrl_plan
    fresh = torch.stack([key[0].to(value.dtype), value[0]]).permute(2, 0, 1, 3)
    stored = plan.pool.layer(module.layer_idx, plan.slots, fresh)
    stored[plan.written] = fresh
    keys, values = stored.index_select(0, plan.paths.flatten()).unflatten(0, plan.paths.shape).permute(2, 0, 3, 1, 4)

    queries = query[0][:, plan.queries].transpose(0, 1)
    by_token = grouped_attention(queries, keys, values, plan.visible, scaling).transpose(1, 2).flatten(0, 1)
    return by_token[plan.real][None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
