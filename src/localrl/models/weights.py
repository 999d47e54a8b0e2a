"""Safetensors files of a model, read a tensor at a time and written a shard at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers.utils import cached_file

from localrl.errors import InputError

_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 2**30

Tensors = Iterable[tuple[str, torch.Tensor]]


def text_name(name: str) -> str:
    """A weight's name in the text model, where a checkpoint such as Qwen3.5's also holds a vision model."""
    return name.replace("language_model.", "")


class StoredWeights:
    """A model's weights on disk, read one tensor at a time."""

    def __init__(self, model: str) -> None:
        """`model` is a folder, or a hub name whose weights are then downloaded."""
        self._places: dict[str, tuple[str, str]] = {}
        try:
            for file in _weight_files(model):
                with safe_open(file, "pt") as content:
                    self._places |= {text_name(name): (file, name) for name in content.keys()}  # noqa: SIM118
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"Cannot read the safetensors weights of {model}: {cause}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def shape(self, name: str) -> tuple[int, ...]:
        if state := self._quantization_state(name):
            return tuple(json.loads(bytes(self.raw(state).tolist()))["shape"])
        file, key = self._places[name]
        with safe_open(file, "pt") as content:
            return tuple(content.get_slice(key).get_shape())

    def raw(self, name: str) -> torch.Tensor:
        file, key = self._places[name]
        with safe_open(file, "pt") as content:  # Opened each time, so that pages are let go with the tensor.
            tensor: torch.Tensor = content.get_tensor(key)
        return tensor

    def read(self, name: str) -> torch.Tensor:
        """As ordinary numbers, also where bitsandbytes stored it in 4 bits."""
        if not self._quantization_state(name):
            return self.raw(name)
        from bitsandbytes.functional import QuantState, dequantize_4bit

        parts = {key.removeprefix(f"{name}."): self.raw(key) for key in self._places if key.startswith(f"{name}.")}
        tensor: torch.Tensor = dequantize_4bit(self.raw(name), QuantState.from_dict(parts, torch.device("cpu")))
        return tensor

    def _quantization_state(self, name: str) -> str | None:
        keys = (f"{name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
        return next((key for key in keys if key in self._places), None)


def write_shards(tensors: Tensors, folder: Path) -> None:
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(tensors), 1):
        name = f"model-{number:05d}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _shards(tensors: Tensors) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor.cpu().contiguous()
    yield shard


def _weight_files(model: str) -> list[str]:
    try:
        index = cached_file(model, _INDEX)
    except OSError:
        return [cached_file(model, "model.safetensors")]
    names = set(json.loads(Path(index).read_bytes())["weight_map"].values())
    return [cached_file(model, name) for name in sorted(names)]
