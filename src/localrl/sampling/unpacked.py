"""Dequantized copies of a small model's layers, for the length of a rollout.

When sampling a small model, unpacking NF4 weights for every token costs about as much as using them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from localrl.models.policy import Policy, dense

MOST_BYTES = 2 * 2**30
"""A fixed limit, not the free memory, so that a resumed run computes the same numbers."""


class UnpackedLayers:
    def __init__(self, policy: Policy) -> None:
        self._decoder = policy.decoder
        layers = {name: layer for name, layer in policy.decoder.named_modules() if isinstance(layer, LoraLayer)}
        size = sum(layer.in_features * layer.out_features for layer in layers.values()) * policy.dtype.itemsize
        self._own = layers if size <= MOST_BYTES else {}
        self._copies = {name: _Unpacked(layer, policy.dtype) for name, layer in self._own.items()}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            self._install(self._copies)
            yield
        finally:
            self._install(self._own)

    def _install(self, layers: dict[str, Any]) -> None:
        for name, layer in layers.items():
            self._decoder.set_submodule(name, layer)


class _Unpacked(torch.nn.Module):
    """The adapter stays apart from the base, as a sum in 16 bits would round small updates away."""

    @torch.no_grad()
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        scale = 0.0 if layer.disable_adapters else layer.scaling["default"]
        self._base = dense(layer.base_layer.weight).to(dtype)
        self._bias = None if layer.base_layer.bias is None else layer.base_layer.bias.to(dtype)
        self._down = layer.lora_A["default"].weight.to(dtype).T
        self._up = (layer.lora_B["default"].weight * scale).to(dtype).T

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2)
        outputs = torch.nn.functional.linear(rows, self._base, self._bias).addmm_(rows @ self._down, self._up)
        return outputs.view(*inputs.shape[:-1], -1)
