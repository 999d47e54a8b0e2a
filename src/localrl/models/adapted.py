"""A base model on disk with a PEFT adapter on it. Nothing holds more than a layer of the base."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file

from localrl import console
from localrl.errors import InputError
from localrl.models.source import ADAPTER_WEIGHTS, read_adapter_config, saved_name
from localrl.models.streamed import assign, skeleton, stored_names, stream_device, streaming, text_config
from localrl.models.token_rows import TOKEN_ROWS
from localrl.models.weights import StoredWeights, text_name
from localrl.recipe.model import ModelSettings

MergeBase = Literal["original", "dequantized"]
_WRAPPER = re.compile(r"\.(token_adapter\.base_layer|base_layer|modules_to_save)\.")
_VISION = re.compile(r"(^|\.)(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\.")


class AdaptedModel:
    """A base model and its adapter, which can be run or merged one layer at a time."""

    def __init__(self, settings: ModelSettings) -> None:
        assert settings.adapter
        self._settings = settings
        self._problem = f"{settings.adapter} does not fit {settings.name}"
        self.config = text_config(settings.name)
        """The merged model's."""
        method = vars(self.config).pop("quantization_config", {}).get("quant_method")
        self._stored = StoredWeights(settings.name)
        tensors = _adapter_tensors(Path(settings.adapter))
        lora = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
        self._rows = _token_rows(tensors, read_adapter_config(Path(settings.adapter)).get("trainable_token_indices"))
        whole = [name for name in tensors if not re.search(rf"\.lora_|\.original_module\.|{TOKEN_ROWS}", name)]
        self._replaced = {_WRAPPER.sub(".", name): tensors[name] for name in whole}
        """Weights that the adapter holds whole, such as embeddings for new tokens."""

        model = skeleton(self.config)
        self._sources = stored_names(model, self.config.tie_word_embeddings)
        ends = set(stored_names(model, tied=True).items()) - {(name, name) for name in self._sources}
        ((head, embedding),) = ends
        self._linear = {f"{n}.weight" for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)} - {head}
        if embedding in self._replaced:
            self.config.vocab_size = len(self._replaced[embedding])
        self._adapted = {f"{name.partition('.lora_')[0]}.weight" for name in lora}
        if {head, embedding} & {*self._adapted, *self._replaced} or head in self._rows:
            self.config.tie_word_embeddings = False
        self._model = skeleton(self.config)
        self.names = sorted(set(stored_names(self._model, self.config.tie_word_embeddings).values()))
        """The merged model's weights."""
        self._require_weights(method)
        self._inject(lora)
        self._quantizes = settings.quantization == "nf4" and not method
        self.bases: tuple[MergeBase, ...] = (
            ("dequantized", "original") if self._quantizes else ("dequantized",) if method else ("original",)
        )
        """What the adapter could be merged into. The first is what it was trained on."""

    @contextmanager
    def running(self, adapter: bool = True) -> Iterator[Any]:
        """The model as it was trained, through PEFT's own forward pass."""
        if adapter:
            with streaming(self._model, partial(self._unmerged, base=self.bases[0])):
                yield self._model
        else:
            model = skeleton(self.config)
            with streaming(model, self._untrained):
                yield model

    def merged(self, name: str, base: MergeBase) -> torch.Tensor:
        """Sums are kept in float16: in bfloat16, most of a small update would round back to the base."""
        weight = self._unmerged(name, base)
        if name not in self._adapted:
            return weight if weight.dtype != torch.float32 else weight.to(self.config.dtype)
        layer = self._model.get_submodule(name.removesuffix(".weight"))
        empty = layer.base_layer.weight
        assign(layer, "base_layer.weight", weight.to(stream_device(), torch.float32, copy=True))
        layer.merge()
        total: torch.Tensor = layer.base_layer.weight.data
        layer.base_layer.weight = empty
        layer.merged_adapters.clear()
        return total.half() if total.abs().max() < torch.finfo(torch.float16).max else total

    def _unmerged(self, name: str, base: MergeBase) -> torch.Tensor:
        weight = self._replaced[name] if name in self._replaced else self._base(name, base)
        if not (trained := self._rows.get(name) or self._rows.get(self._sources[name])):
            return weight
        return weight.index_copy(0, torch.tensor(trained[0]), trained[1].to(weight.dtype))

    def _untrained(self, name: str) -> torch.Tensor:
        """The base's own weight. Rows for tokens that the adapter added are the adapter's."""
        weight = self._base(name, self.bases[0])
        if name in self._replaced and len(self._replaced[name]) != len(weight):
            rows = self._replaced[name]
            return torch.cat([weight[: len(rows)], rows[len(weight) :].to(weight.dtype)])
        return weight

    def _base(self, name: str, base: MergeBase) -> torch.Tensor:
        weight = self._stored.read(self._sources[name])
        if base == "original" or not self._quantizes or name not in self._linear:
            return weight
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        precision = self._settings.precision
        loaded = weight.to(stream_device(), torch.float32 if precision == "auto" else getattr(torch, precision))
        restored: torch.Tensor = dequantize_4bit(*quantize_4bit(loaded, blocksize=64, quant_type="nf4"))
        return restored

    def _require_weights(self, method: str | None) -> None:
        model = self._settings.name
        if method not in (None, "bitsandbytes"):
            raise InputError(f"{model} is quantized with {method}. Set model.name to its 16-bit version.")
        if unknown := sorted({*self._replaced, *self._adapted, *self._rows} - self._sources.keys()):
            raise InputError(f"{self._problem}, which has no {unknown[0]}.")
        for name, source in self._sources.items():
            if source not in self._stored:
                raise InputError(f"The files of {model} have no {source}, so localrl cannot merge it.")
            shape = self._replaced[name].shape if name in self._replaced else self._stored.shape(source)
            if shape != self._model.get_parameter(name).shape:
                raise InputError(f"{self._problem}: the shape of {name} is not what the configuration says.")
            if method and f"{source.removesuffix('.weight')}.SCB" in self._stored:
                raise InputError(f"{model} is stored in 8 bits. Set model.name to its 16-bit version.")

    def _inject(self, lora: dict[str, torch.Tensor]) -> None:
        written = json.loads(Path(str(self._settings.adapter), "adapter_config.json").read_bytes())
        config = LoraConfig(
            target_modules=sorted(name.removesuffix(".weight") for name in self._adapted),
            **{key: written[key] for key in ("r", "lora_alpha", "use_rslora", "use_dora") if key in written},
            **{
                key: {text_name(pattern): value for pattern, value in (written.get(key) or {}).items()}
                for key in ("rank_pattern", "alpha_pattern")
            },
        )
        inject_adapter_in_model(config, self._model, low_cpu_mem_usage=True)
        self._model.eval()
        slots = {saved_name(name): (name, slot) for name, slot in self._model.named_parameters() if ".lora_" in name}
        if differing := sorted(slots.keys() ^ lora.keys()):
            raise InputError(f"{self._problem}: its weights and its configuration disagree on {differing[0]}.")
        for saved, (name, slot) in slots.items():
            if lora[saved].shape != slot.shape:
                raise InputError(f"{self._problem}: {saved} is {list(lora[saved].shape)}, not {list(slot.shape)}.")
            assign(self._model, name, lora[saved].to(stream_device(), torch.float32))


def _token_rows(tensors: dict[str, torch.Tensor], indices: Any) -> dict[str, tuple[list[int], torch.Tensor]]:
    """By weight, the tokens whose rows the adapter replaces, and those rows. `indices` is a list, or one by layer."""
    layers = {name.partition(".token_adapter.")[0]: rows for name, rows in tensors.items() if TOKEN_ROWS in name}
    by_layer = indices if isinstance(indices, dict) else {"": indices}
    return {
        f"{layer}.weight": (tokens, rows)
        for layer, rows in layers.items()
        for ending, tokens in by_layer.items()
        if layer.endswith(text_name(ending))
    }


def _adapter_tensors(folder: Path) -> dict[str, torch.Tensor]:
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    if not any(".lora_" in name for name in tensors):
        raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no LoRA weights.")
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise InputError(f"{folder} cannot be used: {broken[0]} holds NaN or infinity.")
    if any(_VISION.search(name) and ".lora_A." not in name and t.any() for name, t in tensors.items()):
        console.warn("The adapter also trained a vision model. Only the text model is exported.")
    prefix = "base_model.model."
    return {text_name(name.removeprefix(prefix)): t for name, t in tensors.items() if not _VISION.search(name)}
