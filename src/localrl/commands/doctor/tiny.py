"""A model and a recipe that are made on the spot, and take every stage in seconds."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from localrl.commands.run.pipeline import run_recipe
from localrl.errors import RunError
from localrl.recipe.loading import resolve
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_metrics

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_REWARD = "def varied(episodes):\n    return [sum(next(episode.tokens()).reply) % 101 for episode in episodes]\n"


def exercise(backend: str, builds: list[str], folder: Path) -> str:
    """Says what ran, or raises."""
    save_model(folder / "model")
    summary = run_recipe(resolve(_recipe(backend, builds, folder), ()), folder / "run")
    (step,) = (row for row in read_metrics(RunFolder(folder / "run").metrics) if row["stage"] == "grpo")
    if not step.get("grad_norm"):
        raise RunError("The GRPO update had no gradient.")
    if not summary["backend"]["trees"]:
        raise RunError("Prefix trees or the shared sampler failed the start-up check. Runs will take the slow path.")
    made = ", ".join(f"{build['name']} in {build['runtime']}" for build in summary["export"]["builds"])
    sampling = f"the {summary['backend']['sampler']} sampler (gap {step['sampler_gap']:.1g})"
    return f"SFT, {sampling}, a GRPO update, evaluation, {made}"


def _recipe(backend: str, builds: list[str], folder: Path) -> dict[str, Any]:
    rewards = varied_rewards(folder)
    return {
        "model": {"name": str(folder / "model"), "backend": backend, "max_length": 1024},
        "env": {"name": "household", "houses": 1},
        "agent": {"max_reply_tokens": 32, "max_invalid": 2},
        "sft": {"demonstrations": 8, "accumulation": 1, "learning_rate": 3e-3},
        "grpo": {"steps": 1, "tasks_per_step": 2, "group_size": 4, "protect_wins": False, "rewards": rewards},
        "eval": {"tasks": 1, "models": ["grpo"]},
        "export": {"to": builds, "check_tokens": 1024},
    }


def varied_rewards(folder: Path) -> dict[str, Any]:
    """For `grpo.rewards`. A random model wins nothing, and a group of equal rewards would skip the update."""
    (folder / "varied.py").write_text(_REWARD)
    return {"varied": {"file": str(folder / "varied.py")}}


def save_model(folder: Path) -> None:
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}  # Grouped-query attention, as in the real models.
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.05, **sizes, **ends)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def byte_tokenizer(size: int = 0) -> Any:
    """A token for each byte, in SentencePiece's manner. llama.cpp converts no byte-level BPE that it has not met.

    Rare characters fill it up to `size` tokens, so that whatever a random model samples is text.
    """
    special = ["<unk>", "<|im_start|>", "<|im_end|>", "<|pad|>"]
    tokens = [*special, "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [chr(0x20000 + index) for index in range(size - len(tokens))]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(special)
    names = {
        "unk_token": "<unk>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|pad|>",
        "extra_special_tokens": special[1:2],
    }
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_CHATML, add_prefix_space=False, **names)
