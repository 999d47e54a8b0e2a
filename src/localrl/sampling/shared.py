"""The sampler that computes each distinct prefix once, within a batch and from turn to turn.

It batches continuously: each call is one token for every reply, and a prompt can join at any call.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from localrl.models.policy import Policy
from localrl.sampling.decode import Decoder, decode_step
from localrl.sampling.paged import KVPool, TokenSpan
from localrl.sampling.prefixes import PrefixCache, Slots
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler

LONGEST_RUN = 128
"""Attention pads every span to the longest, so a long prompt is cut into several."""


@dataclass
class _Reply:
    decoder: Decoder
    path: Slots


class SharedSampler(Sampler):
    """Samples with continuous batching, and a KV cache that sequences share."""

    continuous = True

    def __init__(self, policy: Policy, version: int | None = None) -> None:
        self._live: dict[Prompt, _Reply] = {}
        self.adopt(policy, version)

    def adopt(self, policy: Policy, version: int | None) -> None:
        """A cache belongs to the weights that filled it. So replies that are under way go on from a new one."""
        self._policy, self._version = policy, version
        self._pool, self._prefixes = KVPool(policy), PrefixCache()
        self._ended: dict[Prompt, Slots] = {}
        for reply in self._live.values():
            del reply.path[:]

    @torch.no_grad()
    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample | None]:
        self._admit(prompts)
        replies = [self._live[prompt] for prompt in prompts]
        hidden, rows = self._compute(prompts, replies)
        decode_step([reply.decoder for reply in replies], self._policy.logits(hidden), decoding, self._version, rows)
        self._ended |= {prompt: self._live.pop(prompt).path for prompt in prompts if self._live[prompt].decoder.ended}
        return [reply.decoder.sample if reply.decoder.ended else None for reply in replies]

    def _admit(self, prompts: Sequence[Prompt]) -> None:
        """New prompts take hold of what is cached of them, before the rest is freed."""
        if not (new := [prompt for prompt in prompts if prompt not in self._live]):
            return
        self._live |= {prompt: _Reply(Decoder(prompt), self._prefixes.find(prompt.ids[:-1])) for prompt in new}
        going_on = {(id(prompt.episode), prompt.role) for prompt in new}
        for prompt in list(self._ended):
            if prompt.episode is None or prompt.episode.ending or (id(prompt.episode), prompt.role) in going_on:
                self._prefixes.release(self._ended.pop(prompt))
        while self._ended and len(self._live) + len(self._ended) > (self._policy.limits.rollouts or math.inf):
            self._prefixes.release(self._ended.pop(next(iter(self._ended))))

    def _compute(self, prompts: Sequence[Prompt], replies: list[_Reply]) -> tuple[torch.Tensor, list[int]]:
        """Extends each path to its last token. Returns the distinct hidden states there, and which is each reply's."""
        spans: list[TokenSpan] = []
        span_ending_at: dict[int, int] = {}
        for prompt, reply in zip(prompts, replies, strict=True):
            path = reply.path
            ids = prompt.ids[len(path) :] + reply.decoder.sample.ids[max(len(path) - len(prompt.ids), 0) :]
            new = self._prefixes.extend(path, ids)
            if path[-1] not in span_ending_at:
                new = max(new, 1)  # Only keys and values are cached, so a known last token is computed again.
                for stop in reversed(range(0, new, LONGEST_RUN)):
                    start = min(stop + LONGEST_RUN, new)
                    spans.append(TokenSpan(ids[len(ids) - start : len(ids) - stop], path[: len(path) - stop]))
                span_ending_at[path[-1]] = len(spans) - 1
        hidden = torch.cat([self._pool.compute(batch) for batch in self._batches(spans)])
        row_of = {slot: row for row, slot in enumerate(span_ending_at)}
        return hidden[list(span_ending_at.values())], [row_of[reply.path[-1]] for reply in replies]

    def _batches(self, spans: list[TokenSpan]) -> Iterator[list[TokenSpan]]:
        """Keeps the order, as a span may read what an earlier one writes. Single tokens are not padded."""
        batch: list[TokenSpan] = []
        longest = longer = 0
        for span in spans:
            longest, longer = max(longest, len(span.ids)), longer + (len(span.ids) > 1)
            if batch and (longest - 1) * longer + len(batch) + 1 > self._policy.limits.tokens:
                yield batch
                batch, longest, longer = [], len(span.ids), len(span.ids) > 1
            batch.append(span)
        yield batch
