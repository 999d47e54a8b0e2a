"""A copy of the policy for sampling, which the trainer cannot disturb. It shares the base's weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.nn.functional import linear, rms_norm

from localrl.models.policy import Policy, dense
from localrl.models.token_rows import TOKEN_ROWS


def frozen(policy: Policy) -> Policy:
    """Unsloth's layers are fused with their adapters, so there the copy is the policy itself."""
    layers = [layer for layer in policy.decoder.modules() if isinstance(layer, LoraLayer)]
    if policy.backend != "transformers" or not layers:
        return policy
    size = sum(layer.in_features * layer.out_features for layer in layers) * policy.dtype.itemsize
    unpack = size <= policy.settings.unpack_gib * 2**30
    tensors = (*policy.model.named_parameters(), *policy.model.named_buffers())
    shared: dict[int, Any] = {id(tensor): tensor for name, tensor in tensors if TOKEN_ROWS not in name}
    shared |= {id(layer): _Frozen(layer, policy.dtype, unpack) for layer in layers}
    shared |= {id(norm): _FusedNorm(norm) for norm in policy.decoder.modules() if _is_rms_norm(norm)}
    twin = copy.copy(policy)
    twin.decoder = copy.deepcopy(policy.decoder, shared).eval()
    twin.head = copy.deepcopy(policy.head, shared)
    return twin


def _is_rms_norm(module: torch.nn.Module) -> bool:
    """Llama's kind. Those that scale by 1 + weight, as Gemma's does, call their epsilon `eps`."""
    weight = getattr(module, "weight", None)
    is_named = type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
    return is_named and weight is not None and weight.dim() == 1


class _FusedNorm(torch.nn.Module):
    """One kernel on a GPU, where transformers' takes eight. It sums in float32 too."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self._weight, self._epsilon = norm.weight.data, norm.variance_epsilon

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(inputs.device.type, enabled=False):  # It would cast the inputs and the weight up.
            return rms_norm(inputs, list(self._weight.shape), self._weight, self._epsilon)


class _Frozen(torch.nn.Module):
    """Unpacking NF4 for every token costs more than using it, so a model that is small enough is unpacked once."""

    @torch.no_grad()
    def __init__(self, layer: Any, dtype: torch.dtype, unpack: bool) -> None:
        super().__init__()
        base, scale = layer.base_layer, 0.0 if layer.disable_adapters else layer.scaling["default"]
        self._down = layer.lora_A["default"].weight.to(dtype, copy=True).T
        self._up = (layer.lora_B["default"].weight * scale).to(dtype).T
        self._base: Callable[[torch.Tensor], torch.Tensor] = base.forward
        self._merged = False
        if unpack and hasattr(base.weight, "quant_state"):
            weight = dense(base.weight).to(dtype).T.contiguous().T  # Faster for the few rows of a decoding step.
            bias = None if base.bias is None else base.bias.to(dtype)
            self._base = lambda rows: linear(rows, weight, bias)
            if dtype == torch.float32:  # In 16 bits, the sum would round small updates away.
                weight.addmm_(self._up.T, self._down.T)
                self._merged = True

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._merged:
            return self._base(inputs)
        rows = inputs.flatten(0, -2).to(self._down.dtype)
        outputs = self._base(rows).addmm_(rows @ self._down, self._up)
        return outputs.view(*inputs.shape[:-1], -1)
