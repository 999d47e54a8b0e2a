"""Writes a model with random weights, which has a real model's cost and needs no download."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import QuantState, get_4bit_type
from transformers import BitsAndBytesConfig

from localrl.models.streamed import skeleton
from localrl.models.weights import write_shards


def write_random_weights(config: Any, folder: Path, dtype: torch.dtype | None = None, in_4_bits: bool = True) -> None:
    """NF4 weights are drawn as they are stored, as quantizing on a CPU is slow.

    The files fix the type that 4-bit layers compute in. With `dtype`, they are as a policy of that type has them.
    """
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    write_shards(_weights(skeleton(config), dtype or torch.bfloat16, in_4_bits), folder)
    if in_4_bits:
        stored = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        config.quantization_config = stored.to_dict()
    config.save_pretrained(folder)


def _weights(model: Any, dtype: torch.dtype, in_4_bits: bool) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            yield name, torch.ones(weight.shape).bfloat16()
        elif in_4_bits and weight.dim() == 2 and ".layers." in name:
            yield name, torch.randint(-(2**63), 2**63 - 1, (weight.numel() // 16,)).view(torch.uint8)[:, None]
            scales = torch.full((weight.numel() // 64,), 0.02)
            state = QuantState(scales, weight.shape, get_4bit_type("nf4", "cpu"), 64, "nf4", dtype)
            yield from ((f"{name}.{key}", value) for key, value in state.as_dict(packed=True).items())
        else:
            noise = torch.randint(-(2**63), 2**63 - 1, (weight.numel() // 8,)).view(torch.int8)
            yield name, noise.view(weight.shape).bfloat16().mul_(2**-12)
