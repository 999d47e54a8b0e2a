"""LoRA layers for training that write and keep fewer tensors than PEFT's, and give the same numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.nn.functional import linear, silu

from localrl.models.policy import Policy, dense


@contextmanager
def fused_layers(policy: Policy) -> Iterator[None]:
    """Backward passes belong inside too. It is one of the fast paths, and does nothing with them or the adapter off."""
    replaced: dict[Any, Any] = {}
    gated = getattr(policy.decoder.config, "hidden_act", None) == "silu"
    for module in policy.decoder.modules() if policy.has_own_layers and policy.adapter_is_on else ():
        if _is_adapted(module):
            replaced[module] = partial(_project, module, policy.dtype)
        elif gated and hasattr(module, "gate_proj") and _is_adapted(getattr(module, "down_proj", None)):
            replaced[module] = partial(_feed_forward, module, policy.dtype)
    replaced = {module: forward for module, forward in replaced.items() if "forward" not in vars(module)}
    try:
        for module, forward in replaced.items():
            module.forward = forward
        yield
    finally:
        for module in replaced:
            del module.forward


def _is_adapted(module: Any) -> bool:
    return isinstance(module, LoraLayer) and isinstance(module.base_layer, torch.nn.Linear)


def _feed_forward(block: Any, dtype: torch.dtype, inputs: torch.Tensor) -> torch.Tensor:
    return _project(block.down_proj, dtype, block.up_proj(inputs), block.gate_proj(inputs))


def _project(layer: Any, dtype: torch.dtype, inputs: torch.Tensor, gate: torch.Tensor | None = None) -> torch.Tensor:
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]
    rows, gates = inputs.flatten(0, -2).to(dtype), gate if gate is None else gate.flatten(0, -2).to(dtype)
    outputs: torch.Tensor = _Projection.apply(rows, gates, down.to(dtype), up.to(dtype), layer.base_layer)  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], -1)


class _Projection(torch.autograd.Function):
    """x W' + x A' B'. With a gate, x is silu(gate) * inputs, which is computed again and not kept."""

    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, gate: torch.Tensor | None, down: torch.Tensor, up: torch.Tensor, base: Any
    ) -> torch.Tensor:
        rows = inputs if gate is None else silu(gate).mul_(inputs)
        narrow = rows @ down.T
        context.save_for_backward(inputs, gate, down, up, narrow)
        context.base = base
        bias = None if base.bias is None else base.bias.to(rows.dtype)
        return linear(rows, dense(base.weight).to(rows.dtype), bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, gate, down, up, narrow = context.saved_tensors
        opened = None if gate is None else silu(gate)
        to_narrow = gradient @ up
        to_adapter = to_narrow.T @ (inputs if opened is None else opened * inputs), gradient.T @ narrow
        if not any(context.needs_input_grad[:2]):
            return None, None, *to_adapter, None
        to_rows = (gradient @ dense(context.base.weight).to(gradient.dtype)).addmm_(to_narrow, down)
        if opened is None:
            return to_rows, None, *to_adapter, None
        return opened.mul_(to_rows), torch.ops.aten.silu_backward(to_rows.mul_(inputs), gate), *to_adapter, None
