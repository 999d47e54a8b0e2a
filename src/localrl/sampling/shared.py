"""The sampler that computes each distinct prefix once, within a batch and from turn to turn.

It batches continuously: each call is one step for every reply that the KV pool has room for, and a prompt can join at
any call. A step samples one token, and one more for each token of the reply's draft that turns out right.
"""

import math
from collections.abc import Iterator, Sequence

import torch

from localrl.models.policy import Policy
from localrl.sampling.block_manager import BlockManager
from localrl.sampling.decode import Decoder, decode_step
from localrl.sampling.drafts import Drafter, as_text
from localrl.sampling.paged import SHORT_SPAN, KVPool, TokenSpan
from localrl.sampling.pool_size import pool_tokens_now
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler

LONGEST_RUN = 128
"""Attention pads every span to the longest, so a long prompt is cut into several."""
MOST_DRAFTED = 128
"""In one step, over all replies. Each drafted token has a row of logits."""
_LEAST_CHANCE = {"cpu": 0.6, "cuda": 0.3}
"""A CPU pays for every token of a pass, so it drafts only what is likely to be right."""


class _Reply:
    def __init__(self, prompt: Prompt) -> None:
        self.decoder = Decoder(prompt)
        self.ids = list(prompt.ids)
        self.text = as_text(prompt.ids)
        """Both hold the prompt, and what has been sampled."""


class _Step:
    """What one step computes: spans of tokens, and for each reply its draft and its rows among the spans' outputs."""

    def __init__(self) -> None:
        self.spans: list[TokenSpan] = []
        self.drafts: dict[Prompt, list[int]] = {}
        self.rows: list[int] = []
        self.row_of_slot: dict[int, int] = {}
        self.outputs = self.drafted = 0


class SharedSampler(Sampler):
    """Samples with continuous batching, from one KV pool that sequences share."""

    continuous = True

    def __init__(self, policy: Policy, version: int | None = None, beside_training: bool = False) -> None:
        self._blocks = BlockManager(pool_tokens_now(policy, beside_training))
        self._pool = KVPool(self._blocks.capacity)
        self._drafter = Drafter(_LEAST_CHANCE[policy.device.type])
        self._replies: dict[Prompt, _Reply] = {}
        self.adopt(policy, version)

    def adopt(self, policy: Policy, version: int | None) -> None:
        """A cache belongs to the weights that filled it. So replies that are under way are prefilled again."""
        self._policy, self._version = policy, version
        self._blocks.evict_all()

    @torch.no_grad()
    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample | None]:
        self._replies |= {prompt: _Reply(prompt) for prompt in prompts if prompt not in self._replies}
        step = self._schedule(prompts, decoding)
        states = [self._pool.compute(self._policy, batch) for batch in self._batches(step.spans)]
        logits = self._policy.logits(states[0] if len(states) == 1 else torch.cat(states))
        decoders = [self._replies[prompt].decoder for prompt in step.drafts]
        decode_step(decoders, logits, decoding, self._version, step.rows, list(step.drafts.values()))
        samples = {prompt: self._settle(prompt) for prompt in step.drafts}
        return [samples.get(prompt) for prompt in prompts]

    def _schedule(self, prompts: Sequence[Prompt], decoding: Decoding) -> _Step:
        """Once a prompt has to wait, none that came later is admitted, or a long one could wait for ever."""
        step, is_full = _Step(), False
        ordered = self._blocks.begin_step(prompts, self._policy.limits.rollouts or math.inf)
        for prompt in ordered:
            if self._blocks.live[prompt].admitted or not is_full:
                is_full |= not self._place(prompt, prompt.decoding or decoding, step)
        if not step.drafts:
            self._place(ordered[0], ordered[0].decoding or decoding, step, at_any_cost=True)
        return step

    def _place(self, prompt: Prompt, decoding: Decoding, step: _Step, at_any_cost: bool = False) -> bool:
        """Gives slots to the reply's new tokens and its draft, and adds them to the step, if there is room."""
        reply, allocation, prefixes = self._replies[prompt], self._blocks.live[prompt], self._blocks.prefixes
        path = allocation.path
        prefixes.follow(path, reply.ids[len(path) : -1])
        if not self._blocks.reserve(allocation, missing := len(reply.ids) - len(path), at_any_cost):
            return False
        most = min(
            decoding.max_tokens - len(reply.decoder.sample.ids) - 1,
            self._blocks.capacity - len(prefixes) - missing,
            MOST_DRAFTED - step.drafted,
        )
        draft = step.drafts[prompt] = self._drafter.draft(reply.text, most, decoding.stop_ids)
        ids = reply.ids[len(path) :] + draft
        new, wanted = prefixes.extend(path, ids), path[-1 - len(draft) :]
        # Only keys and values are cached, so a known token is computed again if no other reply has asked for it.
        if outputs := next((len(wanted) - at for at, slot in enumerate(wanted) if slot not in step.row_of_slot), 0):
            new = max(new, outputs)
            for stop in reversed(range(0, new, LONGEST_RUN)):
                tokens = ids[len(ids) - min(stop + LONGEST_RUN, new) : len(ids) - stop]
                step.spans.append(TokenSpan(tokens, path[: len(path) - stop], 0 if stop else outputs))
            step.row_of_slot |= {slot: step.outputs + row for row, slot in enumerate(wanted[-outputs:])}
            step.outputs += outputs
        step.rows += [step.row_of_slot[slot] for slot in wanted]
        step.drafted += len(draft)
        return True

    def _settle(self, prompt: Prompt) -> Sample | None:
        """Frees the slots of the draft from its first wrong token on."""
        reply = self._replies[prompt]
        sampled = reply.decoder.sample.ids[len(reply.ids) - len(prompt.ids) :]
        self._drafter.learn(reply.text, sampled)
        reply.ids += sampled
        reply.text += as_text(sampled)
        self._blocks.prefixes.truncate(self._blocks.live[prompt].path, len(reply.ids) - 1)
        if not reply.decoder.ended:
            return None
        self._blocks.end(prompt)
        return self._replies.pop(prompt).decoder.sample

    def _batches(self, spans: list[TokenSpan]) -> Iterator[list[TokenSpan]]:
        """Keeps the order, as a span may read what an earlier one writes. Long spans count as padded."""
        batch: list[TokenSpan] = []
        short = longer = longest = 0
        for span in spans:
            size, is_long = len(span.ids), len(span.ids) > SHORT_SPAN
            short, longer, longest = short + size * (not is_long), longer + is_long, max(longest, size)
            if batch and short + longer * longest > self._policy.limits.tokens:
                yield batch
                batch, short, longer, longest = [], size * (not is_long), is_long, size
            batch.append(span)
        yield batch
