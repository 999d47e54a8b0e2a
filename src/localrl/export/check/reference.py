"""The trained model's log-probs on the probes, and how far other logits are from them.

Only the likeliest tokens are kept at each place, and the others count as one. That can only lower a KL.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from localrl import console
from localrl.chat.tool_calls import assistant_message
from localrl.data.conversations import Conversation
from localrl.errors import InputError
from localrl.export.check.probes import Probes, choose_probes
from localrl.export.source import ExportSource
from localrl.files import check_format, fingerprint, staged

FORMAT = 1
_KEPT_TOKENS = 256
_SURE = 0.9
Running = Callable[[bool], AbstractContextManager[Any]]
"""Gives the model, with its adapter on or off."""

_SMALL_TALK = (
    ("What can you do?", "I can answer questions, explain ideas, and help you to plan a task step by step."),
    ("What is 17 times 6?", "17 times 6 is 102."),
    ("Write a Python function that reverses a string.", "def reverse(text):\n    return text[::-1]"),
    ("The build fails on a missing header. What next?", "Find the package that provides it, install that, and retry."),
    ("Name the capital of Peru.", "The capital of Peru is Lima."),
    ("Say in one sentence why the sky is blue.", "Air scatters blue light more than red, so blue comes from all over."),
)


@dataclass(frozen=True)
class Fidelity:
    """How closely a build's predictions match the trained model's."""

    kl: float
    """KL(trained || other), in nats a token."""
    top1: float
    stopping: float | None
    """Where the trained model is sure to stop, the share of places at which the other's first choice is to stop too."""


@dataclass(frozen=True)
class Reference:
    """The trained model's log-probs on the probes, which builds are compared with."""

    probes: Probes
    made_from: str
    """Stands for the adapter, its base and the choice of probes."""
    tokens: torch.Tensor  # [places, kept], likeliest first
    logprobs: torch.Tensor  # [places, kept + 1], the last for all other tokens
    stop_ids: list[int]
    kl_base: float = 0.0

    @classmethod
    def of(cls, probes: Probes, made_from: str, trained: torch.Tensor, stop_ids: frozenset[int]) -> "Reference":
        tokens = trained.topk(min(_KEPT_TOKENS, trained.shape[1] - 1)).indices
        return cls(probes, made_from, tokens, _pooled(trained, tokens), sorted(stop_ids))

    def compare(self, logits: torch.Tensor) -> Fidelity:
        gaps = self.logprobs - _pooled(logits, self.tokens)
        chances, first, stops = self.logprobs.exp(), logits.argmax(dim=1), torch.tensor(self.stop_ids)
        sure = torch.isin(self.tokens[:, 0], stops) & (chances[:, 0] > _SURE)
        return Fidelity(
            kl=torch.where(chances > 0, chances * gaps, 0).sum(dim=1).mean().clamp(min=0).item(),
            top1=(first == self.tokens[:, 0]).float().mean().item(),
            stopping=torch.isin(first[sure], stops).float().mean().item() if sure.any() else None,
        )

    def save(self, path: Path) -> None:
        details = {"probes": asdict(self.probes), "made_from": self.made_from, "stop_ids": self.stop_ids}
        text = json.dumps({"format": FORMAT, **details, "kl_base": self.kl_base})
        with staged(path) as partial:
            save_file({"tokens": self.tokens, "logprobs": self.logprobs}, partial, metadata={"localrl": text})

    @classmethod
    def load(cls, path: Path) -> "Reference":
        try:
            with safe_open(path, "pt") as file:
                details = check_format(json.loads(file.metadata()["localrl"]), FORMAT, path)
                tokens, logprobs = file.get_tensor("tokens").clone(), file.get_tensor("logprobs").clone()
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise InputError(f"{path} is damaged. Delete it, and it is measured again.") from None
        probes = TypeAdapter(Probes).validate_python(details["probes"])
        return cls(probes, details["made_from"], tokens, logprobs, details["stop_ids"], details["kl_base"])


def _pooled(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    parts = []
    for rows, kept in zip(logits.split(32), tokens.split(32), strict=True):
        logprobs = rows.double().log_softmax(dim=1)
        others = logprobs.scatter(1, kept, -torch.inf).logsumexp(dim=1, keepdim=True)
        parts.append(torch.cat([logprobs.gather(1, kept), others], dim=1))
    return torch.cat(parts)


def reference_of(source: ExportSource, running: Running, path: Path) -> Reference:
    """The run's own or the one at `path`, if it is still this model's. Otherwise a new one, saved at `path`."""
    chat, limits = source.chat, (source.settings.check_tokens, source.max_length)
    for file in (source.reference, path):
        # A run's own stays good whatever base is named now, and so shows up a wrong one.
        base = None if file == source.reference else source.base
        made_from = fingerprint(source.identity, base, limits[0], source.prompts_from)
        if file and file.is_file() and (saved := Reference.load(file)).made_from == made_from:
            return saved
    probes = choose_probes(source.conversations(), chat, *limits)
    if probes is None:
        console.warn(
            "With no prompts of the model's own, builds are checked on small talk. Add sft.data=FILE for yours."
        )
        probes = choose_probes(_small_talk(), chat, *limits)
    if probes is None:
        raise InputError(f"No prompt fits in model.max_length={source.max_length} tokens to check builds with.")
    console.say("Recording the trained model's log-probs.")
    with running(True) as model:
        reference = Reference.of(probes, made_from, probes.logits(model), chat.stop_ids)
    with running(False) as model:
        reference = replace(reference, kl_base=reference.compare(probes.logits(model)).kl)
    reference.save(path)
    return reference


def _small_talk() -> Iterator[Conversation]:
    for question, answer in _SMALL_TALK:
        yield Conversation("small talk", [([{"role": "user", "content": question}], assistant_message(answer))], ())
