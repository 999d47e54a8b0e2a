"""What a back end must get right, on the user's own model, before a run is given to it."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from localrl.data.examples import Example
from localrl.errors import RunError
from localrl.models.logprobs import token_logprobs
from localrl.models.packing import pack, segments
from localrl.models.policy import Policy
from localrl.models.source import load_tokenizer
from localrl.models.streamed import skeleton, text_config
from localrl.preflight.longest import try_longest_grpo
from localrl.preflight.sharing import PROBE, choose_paths
from localrl.recipe.model import Backend, ModelSettings
from localrl.recipe.sft import SftSettings
from localrl.records import Tokens
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_metrics
from localrl.train.sft import train_sft


def trial(settings: ModelSettings, backend: Backend, longest: bool) -> None:
    """Raises `RunError` for what is wrong."""
    tokenizer = load_tokenizer(settings)[0]
    probe = tokenizer.encode(PROBE, add_special_tokens=False)
    policy = Policy(settings, backend=backend)
    _require_same_model(policy)
    choose_paths(policy, probe)
    _require_sound_sft(policy, tokenizer, probe)
    if longest and policy.device.type == "cuda":
        try_longest_grpo(policy)


def _require_same_model(policy: Policy) -> None:
    """The adapter must suit the model as transformers loads it, for the export and for any other back end."""
    usual = skeleton(text_config(policy.settings.name))
    layers = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in policy.parameters()}
    if unknown := layers - dict(usual.named_modules()).keys():
        raise RunError(f"It adapts {min(unknown)}, which transformers does not have.")
    if len(policy.head_weight) != len(usual.get_output_embeddings().weight):
        raise RunError("It changes the size of the vocabulary.")


def _require_sound_sft(policy: Policy, tokenizer: Any, probe: list[int]) -> None:
    """Unsloth patches the trainer and the model's loss. A step must still see our own loss, and lower it."""
    examples = [Example([Tokens(0, probe, probe)]), Example([Tokens(0, probe[::-1], probe[:9])])]

    @torch.no_grad()
    def loss() -> float:
        packs = (next(pack(segments(example), 1, share=False)) for example in examples)
        return -torch.cat([token_logprobs(policy, packed) for packed in packs]).mean().item()

    before = loss()
    # In float16, the first few steps may overflow and be skipped.
    settings = SftSettings(demonstrations=1, epochs=8, batch_size=2, accumulation=1, learning_rate=1e-4)
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        train_sft(policy, tokenizer, examples, settings, 0, folder)
        seen = read_metrics(folder.metrics)[0]["loss"]
    if not abs(seen - before) <= policy.rounding:
        raise RunError(f"Its SFT loss is {seen:.3f} where it should be {before:.3f}.")
    if not loss() < before:
        raise RunError("Its SFT steps do not lower the loss.")
