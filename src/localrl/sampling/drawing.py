"""Draws a batch of replies token by token."""

import random
from collections.abc import Sequence

import torch

from localrl.errors import RunError
from localrl.sampling.protocol import Decoding, Prompt, Sample


class Replies:
    """Each reply has its own random stream, so that it does not depend on the rest of the batch."""

    def __init__(self, prompts: Sequence[Prompt], decoding: Decoding) -> None:
        self.samples = [Sample() for _ in prompts]
        self.live = list(range(len(prompts)))
        self._decoding = decoding
        self._streams = [random.Random(prompt.seed) for prompt in prompts]

    def extend(self, logits: torch.Tensor) -> None:
        """Adds a token to each live reply, from logits [live, vocabulary], and retires those that end."""
        logprobs = torch.log_softmax(logits / (self._decoding.temperature or 1.0), dim=-1)
        if logprobs.isnan().any():
            raise RunError("The model's output is NaN. Lower the learning rate, or set model.precision=float32.")
        if self._decoding.temperature == 0:
            tokens = logprobs.argmax(dim=-1, keepdim=True)
        else:
            cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)
            draws = cumulative.new_tensor([[self._streams[index].random()] for index in self.live])
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
        chosen = logprobs.gather(-1, tokens)
        for index, token, logprob in zip(self.live, tokens[:, 0].tolist(), chosen[:, 0].tolist(), strict=True):
            self.samples[index].ids.append(token)
            self.samples[index].logprobs.append(logprob)
        self.live = [index for index in self.live if not self._ended(self.samples[index].ids)]

    def _ended(self, ids: list[int]) -> bool:
        return ids[-1] in self._decoding.stop_ids or len(ids) >= self._decoding.max_tokens
