"""Checks a GGUF file with its own template and vocabulary."""

from contextlib import closing
from pathlib import Path

import torch

from localrl.chat.format import ChatFormat
from localrl.errors import InputError
from localrl.export.check.reference import Reference
from localrl.export.check.result import CheckResult
from localrl.export.source import ExportSource
from localrl.models.gguf import GgufModel, GgufTokenizer
from localrl.sampling.llama_cpp import LlamaCppSampler


def check_gguf(path: Path, source: ExportSource, reference: Reference, max_kl_share: float) -> CheckResult:
    result, probes = CheckResult("llama.cpp"), reference.probes
    length = source.max_length if source.plays else max(map(len, probes.rows))
    try:
        with closing(GgufModel(path, length, repack=False)) as model:
            tokenizer = model.tokenizer
            chat = ChatFormat(
                tokenizer, source.chat.thinking, stops=tokenizer.stop_ids, ollama_form=source.chat.ollama_form
            )
            result.compare_prompts(source.prompts(probes), chat, lambda text: _encode_as_served(tokenizer, text))
            result.problems += _stop_problems(tokenizer, source.chat)
            logits = torch.cat([model.logits(*pair) for pair in zip(probes.rows, probes.places, strict=True)])
            result.judge(reference.compare(logits), reference.kl_base, max_kl_share)
            if source.plays and result.ok:
                result.play = source.play(path.name, source.agent(LlamaCppSampler(model), chat), one_at_a_time=True)
    except InputError as error:
        result.problems.append(str(error))
    return result


def _encode_as_served(tokenizer: GgufTokenizer, text: str) -> list[int]:
    """A server drops the template's BOS if the vocabulary adds one."""
    text = text.removeprefix(tokenizer.bos_token) if tokenizer.adds_bos else text
    return tokenizer(text, add_special_tokens=True)["input_ids"]


def _stop_problems(tokenizer: GgufTokenizer, trained: ChatFormat) -> list[str]:
    if tokenizer.eos_token_id != trained.tokenizer.eos_token_id:
        return [
            f"Its stop token is {tokenizer.eos_token!r}, and the trained model's is {trained.tokenizer.eos_token!r}."
        ]
    if not set(trained.encode(trained.end_of_turn)) <= tokenizer.stop_ids:
        return [f"It does not stop at {trained.end_of_turn!r}, which ends the trained model's turns."]
    return []
