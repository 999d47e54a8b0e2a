"""The policy: a frozen base, usually NF4, with one float32 LoRA adapter."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.utils import logging as transformers_logging

from localrl.errors import InputError
from localrl.files import write_json
from localrl.models import attention
from localrl.models.precision import pick_device, pick_dtype
from localrl.models.source import ADAPTER_WEIGHTS, FORMAT, TRAINING_MARK
from localrl.recipe.schema import ModelSettings

Weights = dict[str, torch.Tensor]


def dense(parameter: Any) -> torch.Tensor:
    """A weight as ordinary numbers, whether or not it is stored in 4 bits."""
    from bitsandbytes.functional import dequantize_4bit

    state = getattr(parameter, "quant_state", None)
    tensor: torch.Tensor = dequantize_4bit(parameter.data, state) if state else parameter.data
    return tensor


class Policy:
    def __init__(self, settings: ModelSettings, seed: int = 0, adapted: bool = True) -> None:
        """An exported model is run as it is, with `adapted` off."""
        self.settings = settings
        self.device = pick_device()
        self.dtype = pick_dtype(settings.precision, self.device)
        self.shares_prefixes = False
        """Whether the fast paths are in use. The start-up check turns them on."""
        base = self._load_base()
        torch.manual_seed(seed)
        self.model = self._add_adapter(base) if adapted else base
        self.decoder = base.get_decoder()
        self.head = base.get_output_embeddings()
        if settings.gradient_checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        self.model.eval()

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if ".lora_" in name}

    def weights(self) -> Weights:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters().items()}

    def set_weights(self, weights: Weights) -> None:
        for name, parameter in self.parameters().items():
            parameter.data = weights[name].to(self.device, torch.float32, copy=True)

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Runs the block with other adapter weights. The base is never touched, so it cannot drift."""
        own = [(parameter, parameter.data) for parameter in self.parameters().values()]
        try:
            self.set_weights(weights)
            yield
        finally:
            for parameter, data in own:
                parameter.data = data

    @contextmanager
    def training(self) -> Iterator[None]:
        """Backward passes belong inside too, as gradient checkpointing runs layers again."""
        self.model.train()
        try:
            with self.attending_with(attention.IMPLEMENTATION) if self.shares_prefixes else nullcontext():
                yield
        finally:
            self.model.eval()

    @contextmanager
    def attending_with(self, implementation: str) -> Iterator[None]:
        config = self.decoder.config
        usual, config._attn_implementation = config._attn_implementation, implementation
        try:
            yield
        finally:
            config._attn_implementation = usual

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def hidden(self, input_ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
        """The last hidden states, [rows, tokens, width]."""
        with self.autocast():
            states: torch.Tensor = self.decoder(input_ids=input_ids, **{"use_cache": False, **inputs}).last_hidden_state
        return states

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(hidden.to(self.head.weight.dtype))
        return logits.float()

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(str(folder), save_embedding_layers=False)
        stored = {"quantization": self.settings.quantization, "precision": str(self.dtype).removeprefix("torch.")}
        write_json(folder / TRAINING_MARK, FORMAT, stored)

    def load(self, folder: Path) -> None:
        set_peft_model_state_dict(self.model, load_file(folder / ADAPTER_WEIGHTS))

    def _load_base(self) -> Any:
        transformers_logging.disable_progress_bar()
        # It asks for a package that only speeds up the repacked layout, which is turned off below.
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        options: dict[str, Any] = {"dtype": self.dtype, "device_map": {"": self.device}, "attn_implementation": "sdpa"}
        if self.settings.quantization == "nf4":
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.dtype
            )
        try:
            base, report = AutoModelForCausalLM.from_pretrained(self.settings.name, output_loading_info=True, **options)
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: cannot load '{self.settings.name}': {error}") from None
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"model.name: {self.settings.name} lacks {len(missing)} weights, such as {missing[0]}.")
        for module in base.modules():
            # bitsandbytes would repack weights at the first pass in eval mode, and that layout has no gradient.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return base

    def _add_adapter(self, base: Any) -> Any:
        if self.settings.adapter is None:
            config = LoraConfig(
                r=self.settings.lora_rank,
                lora_alpha=self.settings.lora_alpha,
                target_modules="all-linear",
                task_type="CAUSAL_LM",
            )
            return get_peft_model(base, config)
        config = LoraConfig.from_pretrained(self.settings.adapter)
        config.lora_dropout = 0.0  # Dropout would make the trainer disagree with the sampler.
        problem = f"model.adapter: {self.settings.adapter} does not fit {self.settings.name}"
        try:
            model = PeftModel.from_pretrained(base, self.settings.adapter, config=config, is_trainable=True)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{problem}: {' '.join(str(error).split())[:300]}") from None
        stored = set(load_file(Path(self.settings.adapter, ADAPTER_WEIGHTS)))
        if stored != {name.replace(".default.", ".") for name, _ in model.named_parameters() if ".lora_" in name}:
            raise InputError(f"{problem}: it adapts other layers than the model has.")
        return model
