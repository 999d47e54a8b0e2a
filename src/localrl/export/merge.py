"""Writes the policy as an ordinary model folder, one shard at a time."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file

from localrl.chat.format import ChatFormat
from localrl.files import write_json
from localrl.models.policy import Policy, dense
from localrl.models.source import MERGED_MARK

FORMAT = 1
_SHARD_BYTES = 2**30


@torch.no_grad()
def write_merged(policy: Policy, chat: ChatFormat, folder: Path) -> None:
    """The adapter is added to the dequantized base that it was trained on, not to the original weights."""
    base = policy.model.get_base_model()
    dtype = torch.float16 if policy.dtype == torch.float16 else torch.bfloat16
    folder.mkdir()
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(base, dtype), 1):
        name = f"model-{number:05d}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")

    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    config.dtype, config.architectures, config.use_cache = dtype, [type(base).__name__], True
    if getattr(config, "mtp_num_hidden_layers", 0):
        config.mtp_num_hidden_layers = 0  # transformers drops that layer's weights, and llama.cpp would look for them.
    config.save_pretrained(folder)
    generation = copy.deepcopy(base.generation_config)
    generation.eos_token_id = sorted(chat.stop_ids)
    generation.to_json_file(folder / "generation_config.json")
    chat.tokenizer.save_pretrained(folder)
    write_json(
        folder / MERGED_MARK, FORMAT, {"base": policy.settings.name, "quantization": policy.settings.quantization}
    )


def _shards(base: Any, dtype: torch.dtype) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    for name, tensor in _merged_tensors(base):
        if sum(held.nbytes for held in shard.values()) > _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor.to("cpu", dtype).contiguous()
    yield shard


def _merged_tensors(base: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in base.named_parameters():
        if ".lora_" in name:
            continue
        tensor = dense(parameter).float()
        owner = base.get_submodule(name.removesuffix(".base_layer.weight")) if ".base_layer.weight" in name else None
        if isinstance(owner, LoraLayer):
            tensor = tensor + owner.get_delta_weight("default").float()
        yield name.replace(".base_layer.", "."), tensor
