"""FP8 in the compressed-tensors format: a scale for each output channel, and activations scaled for each token."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import ModelCompressor, QuantizationConfig
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme, quantize
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp

from localrl import console
from localrl.models.streamed import skeleton, stored_names, text_config
from localrl.models.weights import StoredWeights, write_shards

_SCHEME = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
_SCHEME.format = "float-quantized"


def write_fp8(merged: Path, folder: Path) -> None:
    shutil.copytree(merged, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config, stored = text_config(str(merged)), StoredWeights(str(merged))
    model = skeleton(config)
    names = sorted(set(stored_names(model, config.tie_word_embeddings).values()))
    linear = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    ignored = [name for name, module in linear.items() if module is model.get_output_embeddings()]
    quantized = {f"{name}.weight" for name in linear if name not in ignored}

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        with console.progress("Quantizing to FP8", len(names)) as advance:
            for name in names:
                weight = stored.read(name).to(config.dtype)
                if name in quantized:
                    scale, zero = calculate_qparams(*weight.aminmax(dim=1, keepdim=True), _SCHEME.weights)
                    weight = quantize(weight, scale, zero, _SCHEME.weights, dtype=torch.float8_e4m3fn)
                    yield f"{name}_scale", scale
                yield name, weight
                advance(1, "")

    write_shards(tensors(), folder)
    quantization = QuantizationConfig(
        config_groups={"group_0": _SCHEME}, format=_SCHEME.format, ignore=ignored, quantization_status="compressed"
    )
    ModelCompressor(quantization_config=quantization).update_config(str(folder))


def read_scaled(stored: StoredWeights, name: str) -> torch.Tensor:
    return stored.raw(name).float() * stored.raw(f"{name}_scale").float()


@contextmanager
def rounding_activations(model: Any, stored: StoredWeights) -> Iterator[None]:
    """Rounds the inputs of the FP8 layers, as a runtime does."""

    def rounded(module: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        scale, zero = compute_dynamic_scales_and_zp(inputs[0], _SCHEME.input_activations, module)
        result: torch.Tensor = fake_quantize(inputs[0], scale, zero, _SCHEME.input_activations)
        return result

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if f"{name}.weight_scale" in stored:
                hooks.enter_context(module.register_forward_pre_hook(rounded))
        yield
