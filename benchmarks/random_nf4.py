"""Writes a model with random weights that are in NF4 already, as quantizing on a CPU is slow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import QuantState, get_4bit_type
from transformers import AutoTokenizer, BitsAndBytesConfig

from localrl.models.streamed import skeleton
from localrl.models.weights import write_shards


def write_random_model(config: Any, folder: Path) -> None:
    """The tokenizer is SmolLM2's."""
    torch.manual_seed(0)
    write_shards(_weights(skeleton(config)), folder)
    config.quantization_config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)


def _weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            yield name, torch.ones(weight.shape).bfloat16()
        elif weight.dim() == 2 and ".layers." in name:
            yield name, torch.randint(-(2**63), 2**63 - 1, (weight.numel() // 16,)).view(torch.uint8)[:, None]
            scales = torch.full((weight.numel() // 64,), 0.02)
            state = QuantState(scales, weight.shape, get_4bit_type("nf4", "cpu"), 64, "nf4", torch.bfloat16)
            yield from ((f"{name}.{key}", value) for key, value in state.as_dict(packed=True).items())
        else:
            noise = torch.randint(-(2**63), 2**63 - 1, (weight.numel() // 8,)).view(torch.int8)
            yield name, noise.view(weight.shape).bfloat16().mul_(2**-12)
