"""Writes the adapted model as an ordinary model folder, on the better of its two possible bases."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.errors import InputError
from localrl.export import defaults
from localrl.export.check.reference import Reference
from localrl.export.source import ExportSource
from localrl.files import remove, write_json
from localrl.models.adapted import AdaptedModel, MergeBase
from localrl.models.source import FORMAT, MERGED_MARK
from localrl.models.streamed import Reader, skeleton, stored_names, streaming
from localrl.models.weights import StoredWeights, write_shards


def write_merged(source: ExportSource, reference: Reference, folder: Path) -> dict[str, Any]:
    """Returns the base that was chosen, with the KL from the trained model of each that was measured."""
    adapted, wanted = source.adapted, source.settings.merge_base
    candidates = [base for base in adapted.bases if wanted in (base, "auto")]
    if not candidates:
        raise InputError(f"export.merge_base is {wanted}, but this adapter has only the {adapted.bases[0]} base.")
    chosen, divergences = candidates[0], {}
    _write_weights(adapted, chosen, folder)
    if len(candidates) > 1:
        console.say("Measuring which base is better to merge into.")
        divergences = {
            chosen: _divergence(adapted, StoredWeights(str(folder)).read, reference),
            "original": _divergence(adapted, lambda name: adapted.merged(name, "original"), reference),
        }
        if divergences["original"] < divergences[chosen]:
            chosen = "original"
            _write_weights(adapted, chosen, folder)
    _write_settings(adapted.config, source.chat, source.temperature, folder)
    if not source.thinks:
        defaults.set_default_thinking(folder, source.offers_thinking(reference.probes))
    choice = {"chosen": chosen, "kl": divergences}
    write_json(folder / MERGED_MARK, FORMAT, {"quantization": source.recipe.model.quantization, "merge_base": choice})
    return choice


def _write_weights(adapted: AdaptedModel, base: MergeBase, folder: Path) -> None:
    remove(folder)
    folder.mkdir()

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        with console.progress(f"Merging into the {base} base", len(adapted.names)) as advance:
            for name in adapted.names:
                yield name, adapted.merged(name, base)
                advance(1, "")

    write_shards(tensors(), folder)


def _divergence(adapted: AdaptedModel, read: Reader, reference: Reference) -> float:
    model = skeleton(adapted.config)
    names = stored_names(model, adapted.config.tie_word_embeddings)
    with streaming(model, lambda name: read(names[name])):
        return reference.compare(reference.probes.logits(model)).kl


def _write_settings(config: Any, chat: ChatFormat, temperature: float, folder: Path) -> None:
    config = copy.deepcopy(config)
    config.architectures, config.use_cache = [type(skeleton(config)).__name__], True
    config.eos_token_id = chat.tokenizer.eos_token_id
    if getattr(config, "mtp_num_hidden_layers", 0):
        config.mtp_num_hidden_layers = 0  # That layer's weights are not kept, and a runtime would look for them.
    config.save_pretrained(folder)
    # Nothing of the base's own, whose top-k, top-p and penalties runtimes would apply.
    generation = {"eos_token_id": sorted(chat.stop_ids)} | defaults.sampling(temperature)
    ids = {"bos_token_id": chat.tokenizer.bos_token_id, "pad_token_id": chat.tokenizer.pad_token_id}
    generation |= {name: token for name, token in ids.items() if token is not None}
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2), encoding="utf-8")
    _write_tokenizer(chat, folder)


def _write_tokenizer(chat: ChatFormat, folder: Path) -> None:
    """transformers does not save `add_bos_token`. Where a GGUF file leaves it unsaid, Ollama may add one anyway."""
    chat.tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    opening = chat.render([{"role": "user", "content": "Hello."}], (), chat.thinking, prompt=True)
    bos = chat.tokenizer.bos_token
    adds = bool(bos and opening.startswith(bos) and chat.tokenizer("")["input_ids"][:1] == chat.encode(bos))
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"add_bos_token": adds}, indent=2), encoding="utf-8")
