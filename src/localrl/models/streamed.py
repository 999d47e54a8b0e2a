"""A model that holds one layer at a time, so that any machine can run it over a batch."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM

from localrl.models.devices import pick_device

Reader = Callable[[str], torch.Tensor]
"""Gives a weight by its name."""


@cache
def stream_device() -> torch.device:
    """The GPU, if it has free memory for the largest weight of a 9B model in float32."""
    device = pick_device()
    return device if device.type == "cuda" and torch.cuda.mem_get_info()[0] > 10 * 2**30 else torch.device("cpu")


def text_config(model: str) -> Any:
    whole = AutoConfig.from_pretrained(model)
    config = whole.get_text_config()
    config.dtype = config.dtype or whole.dtype or torch.float32
    if quantization := getattr(whole, "quantization_config", None):
        config.quantization_config = quantization
    return config


def skeleton(config: Any) -> Any:
    """The model with no weights."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with init_empty_weights(include_buffers=False):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="sdpa").eval()


def stored_names(model: Any, tied: bool) -> dict[str, str]:
    """For each weight of a skeleton, the name that it is stored under."""
    names = {name: name for name, _ in model.named_parameters(remove_duplicate=False)}
    modules = {module: name for name, module in model.named_modules()}
    if tied:
        names[f"{modules[model.get_output_embeddings()]}.weight"] = f"{modules[model.get_input_embeddings()]}.weight"
    return names


def parameter_count(config: Any) -> int:
    model = skeleton(config)
    names = set(stored_names(model, config.tie_word_embeddings).values())
    return sum(model.get_parameter(name).numel() for name in names)


@contextmanager
def streaming(model: Any, read: Reader) -> Iterator[None]:
    """Inside, each layer of a skeleton reads its weights when it is called and drops them after. It runs in float32."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(stream_device()))
    with ExitStack() as hooks:
        for prefix, block in _blocks(model, "", set(model._no_split_modules or ())):
            empty = {name: weight for name, weight in block.named_parameters(prefix) if weight.is_meta}
            hooks.enter_context(block.register_forward_pre_hook(partial(_fill, model, empty, read)))
            hooks.enter_context(block.register_forward_hook(partial(_drop, model, empty), always_call=True))
        yield


def assign(model: Any, name: str, weight: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(weight, requires_grad=False))


def _fill(model: Any, empty: dict[str, Any], read: Reader, *_: Any) -> None:
    for name in empty:
        assign(model, name, read(name.replace(".base_layer.", ".")).to(stream_device(), torch.float32))


def _drop(model: Any, empty: dict[str, Any], *_: Any) -> None:
    for name, weight in empty.items():
        assign(model, name, weight)


def _blocks(module: Any, prefix: str, whole: set[str]) -> Iterator[tuple[str, Any]]:
    """The decoder's layers, and the modules around them that have weights. A layer may read its children's."""
    if type(module).__name__ in whole or hasattr(module, "base_layer") or list(module.parameters(recurse=False)):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _blocks(child, f"{prefix}.{name}".lstrip("."), whole)
