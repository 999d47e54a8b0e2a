"""What the checks run on: a GPU cut down to an RTX 4090's memory, a random Qwen3, and a recipe for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import Qwen3Config

from localrl.commands.doctor.tiny import byte_tokenizer, varied_rewards
from localrl.errors import InputError
from localrl.files import staged
from localrl.models.batch_limits import release
from localrl.models.devices import missing_gpu, pick_device, pick_dtype
from localrl.models.policy import Policy, Weights
from localrl.models.random_weights import write_random_weights
from localrl.recipe.loading import resolve
from localrl.runtime.loading import Runtime

GIB = 2**30
_CAP_GIB = 23
_SPECIAL_TOKENS = 4


@dataclass(frozen=True)
class Scale:
    """The size of the model, and of the work that the checks give it."""

    shape: dict[str, int]
    layers: int
    export_layers: int
    """An export holds one layer at a time. All of an 8B model's would be 25 GB to write, and take most of the time."""
    lora_rank: int
    max_length: int
    token_budget: int
    context: int
    """The tokens in a prompt whose decoding is timed, and in an SFT example."""
    reply: int
    batches: tuple[int, ...]
    """How many replies are decoded at once."""
    tasks: int
    turns: int


FULL = Scale(
    {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    layers=36,
    export_layers=4,
    lora_rank=32,
    max_length=8192,
    token_budget=4096,
    context=1000,
    reply=48,
    batches=(8, 64),
    tasks=4,
    turns=8,
)
"""Qwen3-8B, with the settings of the recipe qwen3-8b-alfworld."""
TINY = Scale(
    {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
    layers=2,
    export_layers=2,
    lora_rank=8,
    max_length=1024,
    token_budget=512,
    context=64,
    reply=8,
    batches=(2, 8),
    tasks=1,
    turns=2,
)


class Rig:
    """Holds the model between checks, and hands each the same new adapter."""

    def __init__(self, tiny: bool, folder: Path) -> None:
        self.tiny, self.scale, self.folder, self.device = tiny, TINY if tiny else FULL, folder, pick_device()
        self.peak_gib = 0.0
        """The most that torch's allocator has held of the GPU in the last check."""
        self._loaded: tuple[Runtime, Weights] | None = None
        self._ballast = torch.empty(0)
        name = "CPU"
        if self.device.type == "cuda":
            # Not a limit on the allocator, which the code that asks how much memory is free would not see.
            free = torch.cuda.mem_get_info(self.device)[0]
            self._ballast = torch.empty(max(free - _CAP_GIB * GIB, 0), dtype=torch.uint8, device=self.device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # An RTX 4090 does not choose these kernels.
            name = f"{torch.cuda.get_device_name(self.device)}, with {min(free / GIB, _CAP_GIB):.1f} GiB"
        elif not tiny:
            raise InputError(f"The full run needs a GPU, but {missing_gpu() or 'there is none'}. On a CPU, add --tiny.")
        (folder / "device.txt").write_text(f"{name}, torch {torch.__version__}")

    def model(self, layers: int | None = None) -> Path:
        layers = layers or self.scale.layers
        if not (path := self.folder / f"qwen3-{layers}-layers").exists():
            tokenizer = byte_tokenizer(self.scale.shape["vocab_size"])
            ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
            rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "max_position_embeddings": 40960}
            config = Qwen3Config(**self.scale.shape, **ends, **rope, num_hidden_layers=layers, dtype="bfloat16")
            with staged(path) as partial:
                write_random_weights(config, partial, pick_dtype("auto", self.device))
                tokenizer.save_pretrained(partial)
        return path

    def recipe(self, layers: int | None = None) -> dict[str, Any]:
        """A random model's actions are all invalid, so an episode has `turns` turns, and is rewarded by a hash."""
        scale = self.scale
        model = {"name": str(self.model(layers)), "backend": "transformers"}
        model_sizes = {"lora_rank": scale.lora_rank, "lora_alpha": 2 * scale.lora_rank}
        model_sizes |= {"max_length": scale.max_length, "token_budget": scale.token_budget}
        grpo = {"steps": 2, "tasks_per_step": scale.tasks, "group_size": 4, "learning_rate": 2e-5}
        grpo |= {"protect_wins": False, "validate_every": 0, "checkpoint_every": 1}
        return {
            "model": model | model_sizes | {"unpack_gib": 0},  # An 8B model is too large to unpack.
            "env": {"name": "household", "houses": 1, "max_steps": scale.turns},
            "agent": {"max_reply_tokens": 8, "max_invalid": scale.turns, "parallel": max(scale.batches)},
            "grpo": grpo | {"rewards": varied_rewards(self.folder)},
        }

    def runtime(self) -> Runtime:
        """Its policy is loaded, and has had the start-up check."""
        if self._loaded is None:
            runtime = Runtime(resolve(self.recipe(), ()))
            self._loaded = runtime, runtime.policy.weights()
        runtime, new = self._loaded
        runtime.policy.set_weights(new)
        runtime.policy.model.zero_grad()
        return runtime

    def policy(self) -> Policy:
        return self.runtime().policy

    def unload(self) -> None:
        """Makes room for a check that loads a model of its own."""
        if self._loaded:
            self._loaded[0].close()
        self._loaded = None
        release()

    def tokens(self, count: int, seed: int) -> list[int]:
        return Random(seed).choices(range(_SPECIAL_TOKENS, self.scale.shape["vocab_size"]), k=count)

    @contextmanager
    def watching_memory(self) -> Iterator[None]:
        release()
        if on_gpu := self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        yield
        if on_gpu:
            self.peak_gib = round((torch.cuda.max_memory_reserved() - self._ballast.nbytes) / GIB, 2)
