"""Samples the next tokens of each reply from its logits."""

import math
import random
from collections.abc import Sequence
from itertools import islice

import torch

from localrl.errors import RunError
from localrl.sampling.protocol import Decoding, Prompt, Sample


class Decoder:
    """The state of one reply while it is decoded. It has its own random stream, so the batch does not affect it."""

    def __init__(self, prompt: Prompt) -> None:
        self.sample = Sample()
        self.ended = False
        self.decoding = prompt.decoding
        self._watch = prompt.watch
        self._stream = random.Random(prompt.seed)
        self._draws: list[float] = []

    def draws(self, count: int) -> list[float]:
        """The random numbers of the next tokens. Each position has its own, however often it is asked for."""
        start = len(self.sample.ids)
        self._draws += [self._stream.random() for _ in range(start + count - len(self._draws))]
        return self._draws[start : start + count]

    def add(self, token: int, logprob: float, decoding: Decoding, version: int | None) -> None:
        if math.isnan(logprob):  # One NaN spreads over its row.
            raise RunError("The model's output is NaN. Lower the learning rate.")
        sample = self.sample
        sample.ids.append(token)
        sample.logprobs.append(logprob)
        sample.versions += [] if version is None else [version]
        self.ended = token in decoding.stop_ids or len(sample.ids) >= decoding.max_tokens
        if self._watch and not self.ended:
            self.ended = not self._watch(sample.ids)


def decode_step(
    decoders: Sequence[Decoder],
    logits: torch.Tensor,  # [rows, vocabulary]
    decoding: Decoding,
    version: int | None = None,
    rows: Sequence[int] | None = None,
    drafts: Sequence[Sequence[int]] | None = None,
) -> None:
    """Adds a token to each reply, and goes on for as long as the tokens that it draws are those of the reply's draft.

    A reply has one row of logits, and one more after each token of its draft. Where replies share a history, `rows`
    lists those of each reply in turn.
    """
    unread = iter(rows or range(len(logits)))
    groups: dict[Decoding, list[tuple[Decoder, Sequence[int], list[int]]]] = {}
    for decoder, draft in zip(decoders, drafts or [()] * len(decoders), strict=True):
        own_rows = list(islice(unread, 1 + len(draft)))
        groups.setdefault(decoder.decoding or decoding, []).append((decoder, draft, own_rows))
    for own, members in groups.items():
        draws = [draw for decoder, draft, _ in members for draw in decoder.draws(1 + len(draft))]
        drawn = iter(_draw(logits, own.temperature, [row for *_, own_rows in members for row in own_rows], draws))
        for decoder, draft, own_rows in members:
            for (token, logprob), guess in zip(list(islice(drawn, len(own_rows))), (*draft, None), strict=True):
                decoder.add(int(token), logprob, own, version)
                if decoder.ended or token != guess:
                    break


def _draw(logits: torch.Tensor, temperature: float, rows: list[int], draws: list[float]) -> list[list[float]]:
    """A token and its log-prob for each row. It copies to the device once, and reads from it once."""
    given = torch.tensor([rows, draws], dtype=torch.float64, device=logits.device)
    index, logprobs = given[0].long(), torch.log_softmax(logits / (temperature or 1.0), dim=-1)
    if temperature == 0:
        tokens = logprobs.argmax(dim=-1)[index]
    else:
        cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)
        cumulative = cumulative[index] if rows != list(range(len(logits))) else cumulative
        tokens = torch.searchsorted(cumulative, given[1, :, None] * cumulative[:, -1:], right=True)[:, 0]
        tokens.clamp_(max=logits.shape[1] - 1)  # A row of NaN gives an index past its end.
    return torch.stack([tokens.double(), logprobs[index, tokens].double()], dim=1).tolist()
