"""The sizes of a model that decide its memory."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from localrl.models.source import ADAPTER_WEIGHTS, layer_kinds, open_text_config, read_adapter_config, sharing_obstacle
from localrl.models.streamed import parameter_count, skeleton, text_config
from localrl.recipe.model import ModelSettings


@dataclass(frozen=True)
class Shape:
    """A model's dimensions and weight counts, as numbers of elements and not bytes."""

    parameters: int
    """Of the text model, which is all that is loaded."""
    linear: int
    """Weights of the layers that are quantized and adapted."""
    largest_linear: int
    adapter_per_rank: int
    given_adapter: int | None
    """The weights of `model.adapter`, whose own rank applies."""
    stored_in_4_bits: bool
    vocabulary: int
    width: int
    mlp: int
    queries: int
    keys: int
    """For a token in one layer, over all heads. So are `queries` and `recurrent_width`. The widest layer counts."""
    normed_heads: bool
    layers: int
    recurrent_layers: int
    recurrent_width: int
    recurrent_state: int
    """For a sequence in one layer."""
    can_share: bool

    def adapter(self, rank: int) -> int:
        return self.given_adapter or self.adapter_per_rank * rank


def read_shape(settings: ModelSettings) -> Shape:
    kinds = layer_kinds(open_text_config(settings.name), settings.max_length)
    config = text_config(settings.name)
    model = skeleton(config)
    modules = dict(model.get_decoder().named_modules())
    linears = [module.weight.shape for module in modules.values() if isinstance(module, torch.nn.Linear)]
    layers = list(config.per_layer_config) if config.is_heterogeneous else [config]
    queries, keys = map(max, zip(*map(_attention_widths, layers), strict=True))
    recurrent = getattr(config, "linear_num_value_heads", 0) * getattr(config, "linear_value_head_dim", 0)
    return Shape(
        parameters=parameter_count(config),
        linear=sum(map(math.prod, linears)),
        largest_linear=max(map(math.prod, linears), default=0),
        adapter_per_rank=sum(map(sum, linears)),
        given_adapter=_weights_in(Path(settings.adapter)) if settings.adapter else None,
        stored_in_4_bits=bool(getattr(config, "quantization_config", {}).get("load_in_4bit")),
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp=max(getattr(layer, "intermediate_size", None) or 4 * config.hidden_size for layer in layers),
        queries=queries,
        keys=keys,
        normed_heads=any(name.endswith("q_norm") for name in modules),
        layers=len(kinds),
        recurrent_layers=kinds.count("linear_attention"),
        recurrent_width=recurrent,
        recurrent_state=recurrent * getattr(config, "linear_key_head_dim", 0),
        can_share=not sharing_obstacle(config, settings.max_length),
    )


def _attention_widths(layer: Any) -> tuple[int, int]:
    heads = layer.num_attention_heads
    head = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return heads * head, (getattr(layer, "num_key_value_heads", None) or heads) * head


def _weights_in(adapter: Path) -> int:
    read_adapter_config(adapter)
    with safe_open(adapter / ADAPTER_WEIGHTS, "pt") as content:
        return sum(math.prod(content.get_slice(name).get_shape()) for name in content.keys())  # noqa: SIM118
