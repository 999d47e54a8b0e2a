"""Samples the next token of each reply from its logits."""

import random
from collections.abc import Sequence

import torch

from localrl.errors import RunError
from localrl.sampling.protocol import Decoding, Prompt, Sample


class Decoder:
    """The state of one reply while it is decoded. It has its own random stream, so the batch does not affect it."""

    def __init__(self, prompt: Prompt) -> None:
        self.sample = Sample()
        self.ended = False
        self.decoding = prompt.decoding
        self.watch = prompt.watch
        self.stream = random.Random(prompt.seed)


def decode_step(
    decoders: Sequence[Decoder],
    logits: torch.Tensor,  # [rows, vocabulary]
    decoding: Decoding,
    version: int | None = None,
    rows: Sequence[int] | None = None,
) -> None:
    """Adds a token to each reply. Where replies share a history, `rows` says which logits are whose."""
    groups: dict[Decoding, list[tuple[Decoder, int]]] = {}
    for decoder, row in zip(decoders, rows or range(len(decoders)), strict=True):
        groups.setdefault(decoder.decoding or decoding, []).append((decoder, row))
    for own, members in groups.items():
        _decode_group([decoder for decoder, _ in members], logits, own, version, [row for _, row in members])


def _decode_group(
    decoders: list[Decoder], logits: torch.Tensor, decoding: Decoding, version: int | None, rows: list[int]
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
        draws = cumulative.new_tensor([[decoder.stream.random()] for decoder in decoders])
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[:, 0]
    for decoder, token, logprob in zip(decoders, tokens.tolist(), logprobs[index, tokens].tolist(), strict=True):
        sample = decoder.sample
        sample.ids.append(token)
        sample.logprobs.append(logprob)
        sample.versions += [] if version is None else [version]
        decoder.ended = token in decoding.stop_ids or len(sample.ids) >= decoding.max_tokens
        if decoder.watch and not decoder.ended:
            decoder.ended = not decoder.watch(sample.ids)
