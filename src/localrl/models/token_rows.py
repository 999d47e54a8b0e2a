"""Trained rows of the embedding and the head, for control tokens that a base model has never seen."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper

TOKEN_ROWS = "trainable_tokens_delta"
"""PEFT's name for them. They replace the base's rows, and are not added to them."""
_ALIKE = 0.1
"""Two rows are alike within this share of the usual row's length."""
_SAMPLE = 4096


def rows_to_train(model: Any, tokens: Collection[int]) -> dict[str, list[int]] | None:
    """For PEFT's `trainable_token_indices`, which keeps tied weights tied."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name: sorted(tokens) for name, module in model.named_modules() if module in ends and tokens} or None


def spare_whole_matrices(model: Any) -> None:
    """PEFT copies the whole matrix in every forward pass, which would take longer than a decode step."""
    for wrapper in model.modules():
        if isinstance(wrapper, TrainableTokensWrapper):
            layer = wrapper.token_adapter
            tokens = torch.tensor(layer.token_indices["default"], device=layer.base_layer.weight.device)
            layer.forward = partial(_forward, layer, tokens)
            vars(wrapper)["bias"] = getattr(layer.base_layer, "bias", None)  # TRL's loss reads the head's.


@torch.no_grad()
def is_untrained(head: torch.Tensor, token: int, spare: Sequence[int]) -> bool:
    """Whether a token's row is like that of a `spare` one. The model can then never prefer it to that one."""
    usual = head[:_SAMPLE].float().norm(dim=1).median()
    others = head[[other for other in spare if other != token][-_SAMPLE:]].float()
    return bool(((others - head[token].float()).norm(dim=1) < _ALIKE * usual).any())


def _forward(layer: Any, tokens: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    outputs: torch.Tensor = layer.base_layer(inputs)
    if layer.disable_adapters:
        return outputs
    rows = getattr(layer, TOKEN_ROWS)["default"].to(outputs.dtype)
    if isinstance(layer.base_layer, torch.nn.Linear):
        bias = None if layer.base_layer.bias is None else layer.base_layer.bias[tokens]
        return outputs.index_copy(-1, tokens, torch.nn.functional.linear(inputs, rows, bias).to(outputs.dtype))
    is_trained, row = (inputs[..., None] == tokens).max(dim=-1)
    scale = torch.as_tensor(getattr(layer.base_layer, "embed_scale", 1.0), dtype=rows.dtype)
    return torch.where(is_trained[..., None], rows[row] * scale, outputs)
