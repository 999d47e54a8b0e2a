"""Exports a random model of Qwen3-8B's shape to Q4_K_M and FP8, checks both, and prints the peak of anonymous memory.

    python benchmarks/export_memory.py FOLDER [--layers N] [KEY=VALUE ...]

It needs Linux and 65 GB of disk. The adapter is a QLoRA one with no saved log-probs, which is the most work.
The tokenizer is SmolLM2's, padded to Qwen3's size.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import AutoTokenizer, Qwen3Config

from localrl.models.streamed import skeleton
from localrl.models.weights import write_shards

RANK = 16
SHAPE = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "max_position_embeddings": 40960}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def make_model(folder: Path, layers: int) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = Qwen3Config(**SHAPE, **HEADS, num_hidden_layers=layers, eos_token_id=tokenizer.eos_token_id)
    config.dtype, config.architectures = torch.bfloat16, ["Qwen3ForCausalLM"]
    config.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    shapes = {name: weight.shape for name, weight in skeleton(config).named_parameters()}

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for name, shape in shapes.items():
            yield name, (torch.randn(shape).mul_(0.02) if len(shape) == 2 else torch.ones(shape)).bfloat16()

    write_shards(weights(), folder / "base")
    adapter = {}
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            adapter[f"{layer}.lora_A.weight"] = 0.04 * torch.randn(RANK, shape[1])
            adapter[f"{layer}.lora_B.weight"] = 0.04 * torch.randn(shape[0], RANK)
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, base_model_name_or_path=str((folder / "base").absolute()))
    lora.save_pretrained(folder / "adapter")
    save_file(adapter, folder / "adapter/adapter_model.safetensors")
    print(f"{sum(shape.numel() for shape in shapes.values()) / 1e9:.2f} billion weights", flush=True)


def write_prompts(path: Path) -> None:
    with path.open("w") as stream:
        for start in range(100, 1000, 20):
            reply = " ".join(map(str, range(start, start + 20)))
            messages = [{"role": "user", "content": f"Count from {start}."}, {"role": "assistant", "content": reply}]
            print(json.dumps({"messages": messages}), file=stream)


def anonymous_bytes(process: psutil.Process) -> int:
    """Of a process and its children. Pages that are mapped from files do not count, as the system can drop them."""
    total = 0
    with suppress(psutil.Error, OSError):
        for member in (process, *process.children(recursive=True)):
            lines = Path(f"/proc/{member.pid}/status").read_text().splitlines()
            total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "VmSwap")))
    return total


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=36)
    arguments, overrides = parser.parse_known_args()
    folder = arguments.folder
    make_model(folder, arguments.layers)
    write_prompts(folder / "prompts.jsonl")
    settings = ["model.quantization=nf4", "model.precision=bfloat16", f"sft.data={folder / 'prompts.jsonl'}"]
    command = ["export", str(folder / "adapter"), *settings, *overrides, "--to", "q4_k_m,fp8"]
    started, peak = time.monotonic(), 0
    export = subprocess.Popen([sys.executable, "-m", "localrl.cli", *command, "--out", str(folder / "export")])
    while export.poll() is None:
        peak = max(peak, anonymous_bytes(psutil.Process(export.pid)))
        time.sleep(0.05)
    print(f"peak anonymous memory: {peak / 2**30:.2f} GiB, in {(time.monotonic() - started) / 60:.0f} minutes")
    sys.exit(export.returncode)


if __name__ == "__main__":
    main()
