"""What can be read of a model before its weights: configuration, tokenizer and adapter settings."""

import json
from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.recipe.schema import ModelSettings

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGED_MARK = "localrl.json"


def read_adapter_config(folder: Path) -> dict[str, Any]:
    for name in ("adapter_config.json", ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is not a LoRA adapter: it has no {name}.")
    try:
        config: dict[str, Any] = json.loads((folder / "adapter_config.json").read_bytes())
    except ValueError as error:
        raise InputError(f"{folder / 'adapter_config.json'} is not valid JSON: {error}.") from None
    extras = ("use_dora", "modules_to_save", "trainable_token_indices", "lora_bias", "target_parameters")
    if config.get("peft_type") != "LORA" or config.get("bias", "none") != "none" or any(map(config.get, extras)):
        raise InputError(f"{folder} is not a plain LoRA adapter, which is the only kind that localrl continues.")
    return config


def is_merged(folder: Path) -> bool:
    """Whether localrl merged an adapter into this model."""
    return (folder / MERGED_MARK).is_file()


def load_tokenizer(settings: ModelSettings) -> tuple[Any, set[int]]:
    """The tokenizer and the model's own stop ids. Also proves that the model exists and suits the recipe."""
    if settings.quantization == "nf4" and is_merged(Path(settings.name)):
        raise InputError(
            f"{settings.name} is a merged model, and NF4 would round most of its training away. "
            "Name its base and set model.adapter, or set model.quantization=none."
        )
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    try:
        config = AutoConfig.from_pretrained(settings.name).get_text_config()
        tokenizer = AutoTokenizer.from_pretrained(settings.name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.name: cannot open '{settings.name}'. It must be a model folder, or a Hugging Face model that you "
            f"can reach (a gated one needs `hf auth login`).\n{str(error).strip().splitlines()[0]}"
        ) from None
    limit = getattr(config, "max_position_embeddings", None)
    if limit and settings.max_length > limit:
        raise InputError(
            f"model.max_length is {settings.max_length}, but {settings.name} takes {limit} tokens at most."
        )
    try:
        stops = GenerationConfig.from_pretrained(settings.name).eos_token_id
    except OSError:
        stops = getattr(config, "eos_token_id", None)
    return tokenizer, set(stops if isinstance(stops, list) else [stops]) - {None}
