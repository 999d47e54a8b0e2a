"""Compares an FP8 build, tensor by tensor, with what llmcompressor writes from the same merged model.

llmcompressor does not install beside Unsloth and vLLM, so this runs in an environment of its own, without localrl:

    localrl export RUN --to merged,fp8
    OTHER/bin/python benchmarks/fp8_parity.py RUN/export
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours.dtype == theirs.dtype and torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def differences(ours: Any, theirs: Any, key: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for name in sorted(ours.keys() | theirs.keys()):
            yield from differences(ours.get(name, "absent"), theirs.get(name, "absent"), f"{key}.{name}")
    elif ours != theirs:
        yield f"{key}: ours {ours}, theirs {theirs}"


def main(export: Path, scratch: Path) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(export / "merged")
    oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=["lm_head"]))
    model.save_pretrained(scratch)
    ours, theirs = tensors(export / "fp8"), tensors(scratch)
    equal = sum(same(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())
    print(f"{equal} of {len(ours)} tensors are equal bit for bit. In one only: {sorted(ours.keys() ^ theirs.keys())}")
    first, second = (json.loads((folder / "config.json").read_text()) for folder in (export / "fp8", scratch))
    print(*differences(first, second, "config"), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
