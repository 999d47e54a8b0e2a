"""Checks a merged or FP8 folder: loaded whole where it fits, and otherwise layer by layer."""

from pathlib import Path

import psutil
import torch
from safetensors import SafetensorError

from localrl.chat.format import ChatFormat
from localrl.errors import InputError
from localrl.export.check.probes import Probes
from localrl.export.check.reference import Reference
from localrl.export.check.result import CheckResult
from localrl.export.fp8 import read_scaled, rounding_activations
from localrl.export.source import ExportSource
from localrl.models.devices import pick_device
from localrl.models.policy import Policy
from localrl.models.source import load_tokenizer
from localrl.models.streamed import parameter_count, skeleton, stored_names, streaming, text_config
from localrl.models.weights import StoredWeights
from localrl.recipe.model import ModelSettings
from localrl.sampling.plain import PlainSampler


def check_folder(folder: Path, source: ExportSource, reference: Reference, max_kl_share: float) -> CheckResult:
    result, probes = CheckResult("transformers"), reference.probes
    changes = {"name": str(folder), "adapter": None, "chat_template": None, "quantization": "none", "precision": "auto"}
    settings = source.recipe.model.model_copy(update=changes | {"gradient_checkpointing": False})
    try:
        chat = _check_tokenizer(settings, source.chat, probes, result)
        if not fits_in_memory(folder):
            result.runtime = "transformers, layer by layer"
            result.judge(reference.compare(_streamed_logits(folder, probes)), reference.kl_base, max_kl_share)
            result.notes += ["It is too large to load whole here, so it played no tasks."] if source.plays else []
            return result
        on_cpu = pick_device().type == "cpu"  # There, 16-bit arithmetic would add noise that is not the build's.
        policy = Policy(settings.model_copy(update={"precision": "float32"}) if on_cpu else settings, adapted=False)
        _round_as_loaded(policy.model, text_config(str(folder)).dtype)
        result.judge(reference.compare(probes.logits(policy.model)), reference.kl_base, max_kl_share)
        if source.plays and result.ok:
            result.play = source.play(folder.name, source.agent(PlainSampler(policy), chat))
    except (InputError, SafetensorError) as error:
        result.problems.append(f"transformers cannot load it. {str(error).removeprefix('model.name: ')}")
    return result


def fits_in_memory(folder: Path) -> bool:
    """With a margin, as FP8 weights are unpacked beside themselves."""
    count = parameter_count(text_config(str(folder)))
    if pick_device().type == "cuda":
        return 4 * count < torch.cuda.mem_get_info()[0]
    return bool(12 * count < psutil.virtual_memory().available)


def _check_tokenizer(settings: ModelSettings, trained: ChatFormat, probes: Probes, result: CheckResult) -> ChatFormat:
    tokenizer, stops = load_tokenizer(settings)
    chat = ChatFormat(tokenizer, trained.thinking, stops=stops, ollama_form=trained.ollama_form)
    result.compare_prompts(probes.prompts(trained), chat, chat.encode)
    if stops != trained.stop_ids or tokenizer.eos_token_id != trained.tokenizer.eos_token_id:
        result.problems.append(
            f"Its stop tokens are {sorted(stops)} with {tokenizer.eos_token!r} as the tokenizer's, and the trained "
            f"model's are {sorted(trained.stop_ids)} with {trained.tokenizer.eos_token!r}."
        )
    return chat


def _round_as_loaded(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """A runtime holds the weights in the configuration's type, whatever the files store."""
    for weight in model.parameters():
        if weight.dtype == torch.float32:
            weight.data.copy_(weight.data.to(dtype))


def _streamed_logits(folder: Path, probes: Probes) -> torch.Tensor:
    config, stored = text_config(str(folder)), StoredWeights(str(folder))
    model = skeleton(config)
    names = stored_names(model, config.tie_word_embeddings)
    if missing := [name for name in names.values() if name not in stored]:
        raise InputError(f"It lacks {len(missing)} weights, such as {missing[0]}.")

    def read(name: str) -> torch.Tensor:
        return read_scaled(stored, name) if f"{name}_scale" in stored else stored.read(names[name]).to(config.dtype)

    with streaming(model, read), rounding_activations(model, stored):
        return probes.logits(model)
