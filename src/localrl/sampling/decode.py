"""Draws replies token by token."""

import random
from collections.abc import Sequence

import torch

from localrl.errors import RunError
from localrl.sampling.protocol import Decoding, Prompt, Sample


class Decoder:
    """Each reply has its own random stream, so that it does not depend on the rest of the batch."""

    def __init__(self, prompt: Prompt) -> None:
        self.sample = Sample()
        self.ended = False
        self.decoding = prompt.decoding
        self.watch = prompt.watch
        self.stream = random.Random(prompt.seed)


def draw(
    drawings: Sequence[Decoder],
    logits: torch.Tensor,  # [rows, vocabulary]
    decoding: Decoding,
    version: int | None = None,
    rows: Sequence[int] | None = None,
) -> None:
    """Adds a token to each reply. Where replies share a history, `rows` says which logits are whose."""
    groups: dict[Decoding, list[tuple[Decoder, int]]] = {}
    for drawing, row in zip(drawings, rows or range(len(drawings)), strict=True):
        groups.setdefault(drawing.decoding or decoding, []).append((drawing, row))
    for own, members in groups.items():
        _draw([drawing for drawing, _ in members], logits, own, version, [row for _, row in members])


def _draw(
    drawings: list[Decoder], logits: torch.Tensor, decoding: Decoding, version: int | None, rows: list[int]
) -> None:
    logprobs = torch.log_softmax(logits / (decoding.temperature or 1.0), dim=-1)
    if logprobs[:, 0].isnan().any():  # One NaN spreads over its row.
        raise RunError("The model's output is NaN. Lower the learning rate, or set model.precision=float32.")
    index = torch.as_tensor(rows, device=logits.device)
    if decoding.temperature == 0:
        tokens = logprobs.argmax(dim=-1)[index]
    else:
        cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)
        cumulative = cumulative[index] if rows != list(range(len(logits))) else cumulative
        draws = cumulative.new_tensor([[drawing.stream.random()] for drawing in drawings])
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]
    for drawing, token, logprob in zip(drawings, tokens.tolist(), logprobs[index, tokens].tolist(), strict=True):
        sample = drawing.sample
        sample.ids.append(token)
        sample.logprobs.append(logprob)
        sample.versions += [] if version is None else [version]
        drawing.ended = token in decoding.stop_ids or len(sample.ids) >= decoding.max_tokens
        if drawing.watch and not drawing.ended:
            drawing.ended = not drawing.watch(sample.ids)
