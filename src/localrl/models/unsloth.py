"""Loads the policy through Unsloth, with or without its vLLM engine. Run only on Unsloth's CPU back end so far.

Importing Unsloth patches transformers and TRL for the whole process. `scripts/check_signatures.py` holds the calls
here against the pinned releases.
"""

import os
import tempfile
from functools import cache, partial
from typing import Any

import torch
from peft import LoraConfig

from localrl.errors import RunError
from localrl.recipe.model import ModelSettings


class VllmEngine:
    """vLLM, on the trainer's own weights. Its KV cache is freed whenever the trainer computes."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._awake = True

    def adapter_request(self) -> Any:
        """The adapter as it is now, under a new id. The prefix cache goes by that id, so it cannot be stale."""
        return self._model.load_lora(_scratch().name, load_tensors=True)

    def generate(self, prompts: list[dict[str, Any]], sampling: list[Any], request: Any) -> list[Any]:
        """With no request, it samples the base."""
        torch.cuda.empty_cache()  # Unsloth wakes the engine, which takes back what the trainer has used.
        self._awake = True
        outputs: list[Any] = self._model.fast_generate(prompts, sampling, lora_request=request, use_tqdm=False)
        return outputs

    def sleep(self) -> None:
        if self._awake:
            self._model.vllm_engine.sleep(level=1)
            self._awake = False


def load_with_unsloth(
    settings: ModelSettings, lora: LoraConfig, dtype: torch.dtype, seed: int, with_vllm: bool
) -> tuple[Any, VllmEngine | None]:
    """A PEFT model with a new adapter of the shape that `lora` describes."""
    _configure(with_vllm)
    from unsloth import FastLanguageModel

    # Not "unsloth", whose offloading makes every checkpoint in the process reentrant.
    checkpointing = settings.gradient_checkpointing
    base, _ = FastLanguageModel.from_pretrained(
        model_name=settings.name,
        use_exact_model_name=True,  # Or it loads a quantization of its own, which the export knows nothing of.
        max_seq_length=settings.max_length,
        dtype=dtype,
        load_in_4bit=settings.quantization == "nf4",
        use_gradient_checkpointing=checkpointing,
        fix_tokenizer=False,
        offload_embedding=False,
        fast_inference=with_vllm,
        max_lora_rank=max(lora.r, *lora.rank_pattern.values(), 8),
    )
    model = FastLanguageModel.get_peft_model(
        base,
        r=lora.r,
        lora_alpha=lora.lora_alpha,
        target_modules=_targets(base, lora),
        layers_to_transform=lora.layers_to_transform,
        use_rslora=lora.use_rslora,
        rank_pattern=lora.rank_pattern,
        alpha_pattern=lora.alpha_pattern,
        lora_dropout=0.0,
        use_gradient_checkpointing=checkpointing,
        random_state=seed,
    )
    model.peft_config["default"].base_model_name_or_path = settings.name
    _keep_masks_and_tokens(base.get_decoder(), dtype)
    return model, _engine_of(model, settings.max_length) if with_vllm else None


def _configure(with_vllm: bool) -> None:
    """Unsloth reads these when it is imported."""
    os.environ["UNSLOTH_VLLM_STANDBY"] = str(int(with_vllm))
    os.environ["UNSLOTH_VLLM_MERGED_ROLLOUT"] = "0"  # It would fold the adapter into the weights that are shared.
    os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", f"{_scratch().name}/compiled")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="localrl-")


def _targets(base: Any, lora: LoraConfig) -> list[str] | str:
    """Unsloth's own list has no projection of linear attention."""
    if lora.target_modules != "all-linear":
        return lora.target_modules if isinstance(lora.target_modules, str) else sorted(lora.target_modules)
    layers = base.get_decoder().named_modules()
    return sorted({name.rpartition(".")[2] for name, layer in layers if isinstance(layer, torch.nn.Linear)})


def _keep_masks_and_tokens(decoder: Any, dtype: torch.dtype) -> None:
    """On a GPU, Unsloth silently drops masks in training, and cuts a row at the context's length. A tree is longer.

    Both flags are private. If the first stops working, the start-up check sees it, and `Policy.hidden` the second.
    """
    decoder._unsloth_keep_padding_mask = True
    decoder._unsloth_allow_packed_overlength = True
    decoder.register_forward_pre_hook(partial(_with_additive_mask, dtype), with_kwargs=True)


def _with_additive_mask(dtype: torch.dtype, decoder: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
    mask = inputs.get("attention_mask")
    if mask is None or mask.dim() != 4 or mask.dtype != torch.bool:
        return args, inputs
    additive = torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill_(mask, 0)
    return args, inputs | {"attention_mask": additive}


def _engine_of(model: Any, max_length: int) -> VllmEngine:
    """Unsloth goes on with less than it was asked for, and only prints so."""
    if not hasattr(model, "vllm_engine"):
        raise RunError("Unsloth did not start vLLM on this GPU.")
    config = model.vllm_engine.llm_engine.model_config
    if config.max_model_len < max_length:
        raise RunError(f"vLLM's cache holds {config.max_model_len} tokens, and model.max_length is {max_length}.")
    if not config.enable_sleep_mode:
        raise RunError("vLLM has no standby for this model, so it would leave the trainer no memory.")
    return VllmEngine(model)
