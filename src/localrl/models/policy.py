"""The policy: a frozen base, usually NF4, with one float32 LoRA adapter."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from huggingface_hub.utils.tqdm import enable_progress_bars
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
)
from transformers.utils import logging as transformers_logging

from localrl.errors import InputError, RunError
from localrl.files import write_json
from localrl.models import attention
from localrl.models.base_weights import BaseRecord, base_record, require_own_base
from localrl.models.batch_limits import BatchLimits
from localrl.models.devices import ROUNDING, pick_device, pick_dtype
from localrl.models.source import ADAPTER_WEIGHTS, FORMAT, TRAINING_MARK, saved_name, trained_with
from localrl.models.token_rows import TOKEN_ROWS, rows_to_train, spare_whole_matrices
from localrl.models.unsloth import VllmEngine, load_with_unsloth
from localrl.recipe.model import Backend, ModelSettings

Weights = dict[str, torch.Tensor]
_MUST_AGREE = ("lora_alpha", "use_rslora", "alpha_pattern", "trainable_token_indices")


def dense(parameter: Any) -> torch.Tensor:
    """A weight as ordinary numbers, whether or not it is stored in 4 bits."""
    from bitsandbytes.functional import dequantize_4bit

    state = getattr(parameter, "quant_state", None)
    tensor: torch.Tensor = dequantize_4bit(parameter.data, state) if state else parameter.data
    return tensor


class Policy:
    """The model that is trained and sampled: a frozen base with one LoRA adapter."""

    def __init__(
        self,
        settings: ModelSettings,
        seed: int = 0,
        adapted: bool = True,
        backend: Backend = "transformers",
        trained_tokens: Collection[int] = (),
    ) -> None:
        """`adapted=False` loads no LoRA adapter, as for an exported model.

        A new adapter also trains the rows of `trained_tokens`, in the embedding and the head.
        """
        self.settings = settings
        self.backend = backend
        self.device = pick_device()
        self.dtype = pick_dtype(settings.precision, self.device)
        self.limits = BatchLimits(settings.token_budget)
        self.shares_prefixes = False
        """Whether the fast paths are in use. The start-up check turns them on."""
        self.engine: VllmEngine | None = None
        if backend == "transformers":
            base = self._load_base()
            torch.manual_seed(seed)
            self.model = self._add_adapter(base, trained_tokens) if adapted else base
            if settings.gradient_checkpointing:
                base.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            self.model, self.engine = load_with_unsloth(settings, self._lora(), self.dtype, seed, backend == "vllm")
            base = self.model.get_base_model()
        self.decoder = base.get_decoder()
        self.head = base.get_output_embeddings()
        self.head_weight: torch.Tensor = getattr(self.head, "original_module", self.head).weight
        """The base's own, without trained rows."""
        self.set_weights(self.weights())  # In float32, whatever the loader chose.
        if settings.adapter and adapted:
            self._continue(Path(settings.adapter))
        self.model.eval()

    @cached_property
    def base(self) -> BaseRecord:
        """It is read once, as the files may change while these weights stay in memory."""
        return base_record(self.settings.name)

    @property
    def has_own_layers(self) -> bool:
        """Whether the fast paths replace the model's attention and its adapted layers. Unsloth's do not allow it."""
        return self.shares_prefixes and self.backend == "transformers"

    @property
    def sampler(self) -> Literal["vllm", "shared", "plain"]:
        if self.engine:
            return "vllm"
        return "shared" if self.has_own_layers else "plain"

    @property
    def rounding(self) -> float:
        """The largest mean gap in log-probs that is no fault. An FP8 build rounds its activations, in any precision."""
        coarse = any(hasattr(layer, "quantization_scheme") for layer in self.decoder.modules())
        return ROUNDING[torch.bfloat16 if coarse else self.dtype]

    @property
    def heads_a_key(self) -> int:
        """The query heads that share each key head."""
        config = self.decoder.config
        return int(
            config.num_attention_heads // (getattr(config, "num_key_value_heads", None) or config.num_attention_heads)
        )

    @property
    def adapter_is_on(self) -> bool:
        return any(not layer.disable_adapters for layer in self.decoder.modules() if isinstance(layer, LoraLayer))

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        named = self.model.named_parameters()
        return {name: parameter for name, parameter in named if ".lora_" in name or TOKEN_ROWS in name}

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
    def switched(self, weights: Weights | None) -> Iterator[None]:
        """Runs the block under other adapter weights, or under none, whether or not the adapter is on outside it."""
        layers, was_on = self.model.base_model, self.adapter_is_on
        switch = {True: layers.enable_adapter_layers, False: layers.disable_adapter_layers}
        try:
            switch[weights is not None]()
            with nullcontext() if weights is None else self.using(weights):
                yield
        finally:
            switch[was_on]()

    def weights_in(self, folder: Path) -> Weights | None:
        """Those of another adapter, if it is for the same base and has the same shape and scale."""
        own, other = self.model.peft_config["default"], LoraConfig.from_pretrained(str(folder))
        names = {saved_name(name): name for name in self.parameters()}
        stored = {names.get(key, key): w for key, w in load_file(folder / ADAPTER_WEIGHTS).items()}
        fits = (
            other.base_model_name_or_path == self.settings.name
            and trained_with(folder).get("quantization", "none") == self.settings.quantization
            and all(getattr(own, name) == getattr(other, name) for name in _MUST_AGREE)
            and {key: w.shape for key, w in stored.items()} == {key: w.shape for key, w in self.parameters().items()}
        )
        return stored if fits else None

    @contextmanager
    def training(self) -> Iterator[None]:
        """Backward passes belong inside too, as gradient checkpointing runs layers again."""
        self.rest_engine()
        self.model.train()
        try:
            with self.attending_with(attention.IMPLEMENTATION) if self.shares_prefixes else nullcontext():
                yield
        finally:
            self.model.eval()

    def rest_engine(self) -> None:
        if self.engine:
            self.engine.sleep()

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
        states: torch.Tensor = self.decode(input_ids, **inputs).last_hidden_state
        return states

    def decode(self, input_ids: torch.Tensor, **inputs: Any) -> Any:
        with self.autocast():
            output = self.decoder(input_ids=input_ids, **{"use_cache": False, **inputs})
        if (kept := output.last_hidden_state.shape[1]) != input_ids.shape[1]:
            raise RunError(f"The {self.backend} back end cut a row of {input_ids.shape[1]} tokens to {kept}.")
        return output

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Scaled as Cohere's are, and capped as Gemma's are."""
        logits: torch.Tensor = self.head(hidden.to(self.head_weight.dtype)).float()
        if scale := getattr(self.decoder.config, "logit_scale", None):
            logits = logits * scale
        cap = getattr(self.decoder.config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(str(folder), save_embedding_layers=False)
        self.mark(folder)

    def mark(self, folder: Path) -> None:
        """Says beside a saved adapter which base it has, and how that was loaded."""
        stored = {"quantization": self.settings.quantization, "precision": str(self.dtype).removeprefix("torch.")}
        write_json(folder / TRAINING_MARK, FORMAT, stored | {"base": self.base})

    def load(self, folder: Path) -> None:
        require_own_base(folder, self.settings.name, self.base)
        set_peft_model_state_dict(self.model, load_file(folder / ADAPTER_WEIGHTS))

    def _load_base(self) -> Any:
        transformers_logging.disable_progress_bar()
        if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            enable_progress_bars()  # Those of downloads, which can be long.
        # It asks for a package that only speeds up the repacked layout, which is turned off below.
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        options: dict[str, Any] = {"dtype": self.dtype, "device_map": {"": self.device}, "attn_implementation": "sdpa"}
        if self.settings.quantization == "nf4":
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.dtype
            )
        try:
            config = AutoConfig.from_pretrained(self.settings.name)
            only_with_vision = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and hasattr(config, "text_config")
            loader = AutoModelForImageTextToText if only_with_vision else AutoModelForCausalLM
            base, report = loader.from_pretrained(self.settings.name, output_loading_info=True, **options)
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: cannot load '{self.settings.name}': {error}") from None
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"model.name: {self.settings.name} lacks {len(missing)} weights, such as {missing[0]}.")
        for module in base.modules():
            # bitsandbytes would repack weights at the first pass in eval mode, and that layout has no gradient.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return base

    def _lora(self) -> LoraConfig:
        settings = self.settings
        if settings.adapter is None:
            shape = {"r": settings.lora_rank, "lora_alpha": settings.lora_alpha, "target_modules": "all-linear"}
            return LoraConfig(**shape, task_type="CAUSAL_LM")
        config = LoraConfig.from_pretrained(settings.adapter)
        config.lora_dropout = 0.0  # Dropout would make the trainer disagree with the sampler.
        config.inference_mode, config.init_lora_weights = False, True
        return config

    def _add_adapter(self, base: Any, trained_tokens: Collection[int]) -> Any:
        config = self._lora()
        if not self.settings.adapter:
            config.trainable_token_indices = rows_to_train(base, trained_tokens)
        config.base_model_name_or_path = None  # PEFT fills it in, and warns if it was another name.
        try:
            model = get_peft_model(base, config)
        except ValueError as error:
            raise self._misfit(error) from None
        spare_whole_matrices(model)
        return model

    def _continue(self, adapter: Path) -> None:
        require_own_base(adapter, self.settings.name, self.base)
        stored = load_file(adapter / ADAPTER_WEIGHTS)
        if set(stored) != set(map(saved_name, self.parameters())):
            raise self._misfit("it adapts other layers than the model has.")
        try:
            set_peft_model_state_dict(self.model, stored)
        except RuntimeError as error:
            raise self._misfit(error) from None

    def _misfit(self, cause: object) -> InputError:
        adapter = f"model.adapter: {self.settings.adapter}" if self.settings.adapter else "LoRA"
        return InputError(f"{adapter} does not fit {self.settings.name}: {' '.join(str(cause).split())[:300]}")
