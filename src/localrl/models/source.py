"""What can be read of a model before its weights: configuration, tokenizer and adapter settings."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from localrl import console
from localrl.chat.named_templates import read_template
from localrl.errors import InputError
from localrl.files import fingerprint, read_json
from localrl.recipe.model import ModelSettings
from localrl.recipe.paths import moved_paths

ADAPTER_WEIGHTS = "adapter_model.safetensors"
TRAINING_MARK = "training.json"
"""In an adapter's folder: how its base was stored, which PEFT does not record."""
MERGED_MARK = "localrl.json"
FORMAT = 1
_UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "lora_bias", "target_parameters")
_ONLY_EXPORTED = ("use_dora", "modules_to_save", "ensure_weight_tying")
_LEAVING_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
"""Other initializations, such as PiSSA, take their start out of the base's weights."""


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def read_adapter_config(folder: Path) -> dict[str, Any]:
    for name in ("adapter_config.json", ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is not a LoRA adapter: it has no {name}.")
    try:
        config: dict[str, Any] = json.loads((folder / "adapter_config.json").read_bytes())
    except ValueError as error:
        raise InputError(f"{folder / 'adapter_config.json'} is not valid JSON: {error}.") from None
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise InputError(f"{folder} is not a LoRA adapter, which is the only kind that localrl reads.")
    if used := [key for key in _UNSUPPORTED if config.get(key)]:
        raise InputError(f"{folder} uses PEFT's {used[0]}, which localrl does not support.")
    if config.get("init_lora_weights") not in _LEAVING_THE_BASE:
        raise InputError(
            f"{folder} began as {config['init_lora_weights']}, which changes the base. Convert it to LoRA."
        )
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, "numpy"):
            return config
    except SafetensorError as error:
        raise InputError(f"{folder / ADAPTER_WEIGHTS} is damaged: {error}.") from None


def require_plain_lora(folder: Path) -> None:
    config = read_adapter_config(folder)
    if config.get("bias", "none") != "none" or any(map(config.get, _ONLY_EXPORTED)):
        raise InputError(f"{folder} is not a plain LoRA adapter. localrl can export it, but not run or continue it.")


def saved_name(parameter: str) -> str:
    """What PEFT calls one of an adapter's parameters in its file."""
    return parameter.replace(".default", "").replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def trained_with(folder: Path) -> dict[str, Any]:
    """The `quantization` and `precision` of an adapter's base, if localrl trained it."""
    mark = read_json(folder / TRAINING_MARK, FORMAT) if (folder / TRAINING_MARK).is_file() else {}
    return {key: mark[key] for key in ("quantization", "precision") if key in mark}


def is_merged(model: str) -> bool:
    """Whether localrl merged an adapter into this model, which is a folder or a hub name."""
    if Path(model).exists():
        return Path(model, MERGED_MARK).is_file()
    from huggingface_hub import hf_hub_download

    try:
        return bool(hf_hub_download(model, MERGED_MARK))
    except (OSError, ValueError):
        return False


def load_tokenizer(settings: ModelSettings) -> tuple[Any, set[int]]:
    """The tokenizer and the model's own stop ids. Also proves that the model exists and suits the recipe.

    An adapter that has a tokenizer was trained with that one, whose template or stop token may not be the base's.
    """
    own = settings.adapter and Path(settings.adapter, "tokenizer_config.json").is_file()
    if settings.quantization == "nf4" and is_merged(settings.name):
        raise InputError(
            f"{settings.name} is a merged model, and NF4 would round most of its training away. "
            "Name its base and set model.adapter, or set model.quantization=none."
        )
    from transformers import AutoTokenizer, GenerationConfig

    config, limit = open_text_config(settings.name), context_limit(settings.name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(settings.adapter if own else settings.name, mistral_format=False)
    except (OSError, ValueError) as error:
        raise _unopened(str(settings.adapter if own else settings.name), error) from None
    if settings.chat_template:
        _give_template(tokenizer, read_template(settings.chat_template), settings.adapter if own else None)
    if limit and settings.max_length > limit:
        raise InputError(
            f"model.max_length is {settings.max_length}, but {settings.name} takes {limit} tokens at most."
        )
    try:
        stops = GenerationConfig.from_pretrained(settings.name).eos_token_id
    except OSError:
        stops = getattr(config, "eos_token_id", None)
    return tokenizer, set(stops if isinstance(stops, list) else [stops]) - {None}


def _give_template(tokenizer: Any, template: str, adapter: str | None) -> None:
    """An adapter keeps the one that it was trained with, which localrl may have extended."""
    if not adapter or not tokenizer.chat_template:
        tokenizer.chat_template = template
    elif template not in tokenizer.get_chat_template():
        console.say(f"{adapter} keeps the chat template that it was trained with, in place of model.chat_template.")


def fetch_weights(model: str) -> None:
    """Ahead of a loader that shows no progress. It is for that loader to explain a failure."""
    from huggingface_hub import snapshot_download

    if not Path(model).exists():
        with suppress(OSError):
            snapshot_download(model, allow_patterns="model*.safetensors")


def capped_length(model: str, wanted: int) -> int:
    """The length, or else the longest that the model takes."""
    return min(wanted, context_limit(model) or wanted)


def context_limit(model: str) -> int | None:
    return getattr(open_text_config(model), "max_position_embeddings", None)


def has_experts(model: str) -> bool:
    config = open_text_config(model)
    return any(getattr(config, key, 0) for key in ("num_experts", "num_local_experts", "n_routed_experts"))


def layer_kinds(config: Any, max_length: int) -> list[str]:
    """A sliding window that holds `max_length` tokens hides none, and counts as full attention."""
    slides = (getattr(config, "sliding_window", None) or max_length) < max_length
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return ["full_attention" if kind == "sliding_attention" and not slides else kind for kind in kinds]


def sharing_obstacle(config: Any, max_length: int) -> str | None:
    """Why a model cannot share prefixes, where its configuration shows that. A short probe could miss a window."""
    if kinds := set(layer_kinds(config, max_length)) - {"full_attention"}:
        return f"the model has {min(kinds).replace('_', ' ')} layers"
    return "the model's layers differ in shape" if config.is_heterogeneous else None


def open_text_config(model: str) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(model).get_text_config()
    except (OSError, ValueError) as error:
        raise _unopened(model, error) from None


def _unopened(model: str, error: Exception) -> InputError:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error.__cause__, GatedRepoError):
        return InputError(
            f"model.name: {model} is gated. Accept its licence at https://huggingface.co/{model}, "
            "and then log in with `hf auth login`, or set HF_TOKEN."
        )
    return InputError(
        f"model.name: cannot open '{model}'. It must be a model folder, or a Hugging Face model that you "
        f"can reach (a private one needs `hf auth login`).\n{str(error).strip().splitlines()[0]}"
    )


def adapter_settings(folder: Path) -> dict[str, Any]:
    """An adapter that localrl did not train is taken to have had its base as it is stored."""
    base = read_adapter_config(folder).get("base_model_name_or_path")
    base = moved_paths(folder.parent.parent).get(str(base), base)
    return {"name": base, "adapter": str(folder), "quantization": "none"} | trained_with(folder)


def base_identity(model: ModelSettings) -> str:
    """Changes when the base does, or how it is stored."""
    weights = sorted(Path(model.name).glob("*.safetensors"))
    return fingerprint(model.name, model.quantization, [(f.stat().st_size, f.stat().st_mtime_ns) for f in weights])
