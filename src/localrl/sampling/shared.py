"""The sampler that computes each distinct prefix once, within a batch and from turn to turn."""

from collections.abc import Iterator, Sequence
from itertools import count

import torch

from localrl.models.policy import Policy
from localrl.sampling.drawing import Replies
from localrl.sampling.paged import Pool, Run
from localrl.sampling.protocol import Decoding, Prompt, Sample
from localrl.sampling.unpacked import UnpackedLayers

_ROOT = -1
LONGEST_RUN = 128
"""Attention pads every run to the longest, so a long prompt is cut into several."""


class SharedSampler:
    """Its cache belongs to the weights that filled it: make a new sampler whenever the adapter changes."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._pool = Pool(policy)
        self._layers = UnpackedLayers(policy)
        self._tree: dict[tuple[int, int], int] = {}  # (the parent's slot, token) -> slot
        self._free: Iterator[int] = count()

    @torch.no_grad()
    def sample(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        with self._layers.in_use():
            return self._sample(prompts, decoding)

    def _sample(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        paths = self._keep_only([prompt.ids[:-1] for prompt in prompts])
        hidden = self._advance(paths, [prompt.ids[len(path) :] for prompt, path in zip(prompts, paths, strict=True)])
        replies = Replies(prompts, decoding)
        while True:
            replies.extend(self._policy.logits(hidden))
            if not replies.live:
                return replies.samples
            hidden = self._advance(
                [paths[i] for i in replies.live], [replies.samples[i].ids[-1:] for i in replies.live]
            )

    def _keep_only(self, prefixes: list[list[int]]) -> list[list[int]]:
        """The cached path of each prefix. Every other slot is freed, which is how finished episodes leave."""
        kept: dict[tuple[int, int], int] = {}
        paths = []
        for ids in prefixes:
            path, slot = [], _ROOT
            for token in ids:
                edge = (slot, token)
                if edge not in self._tree:
                    break
                kept[edge] = slot = self._tree[edge]
                path.append(slot)
            paths.append(path)
        self._tree = kept
        used = set(kept.values())
        self._free = (slot for slot in count() if slot not in used)
        return paths

    def _advance(self, paths: list[list[int]], additions: list[list[int]]) -> torch.Tensor:
        """Extends each path in place, and returns the hidden state at its new end."""
        runs: list[Run] = []
        run_ending_at: dict[int, int] = {}
        for path, ids in zip(paths, additions, strict=True):
            new = self._extend(path, ids)
            if path[-1] not in run_ending_at:
                new = max(new, 1)  # Only keys and values are cached, so a known last token is computed again.
                for stop in reversed(range(0, new, LONGEST_RUN)):
                    start = min(stop + LONGEST_RUN, new)
                    runs.append(Run(ids[len(ids) - start : len(ids) - stop], path[: len(path) - stop]))
                run_ending_at[path[-1]] = len(runs) - 1
        hidden = torch.cat([self._pool.compute(batch) for batch in self._batches(runs)])
        return hidden[[run_ending_at[path[-1]] for path in paths]]

    def _extend(self, path: list[int], ids: list[int]) -> int:
        """Returns how many of the tokens, all at the end, got a new slot."""
        before = len(self._tree)
        for token in ids:
            edge = (path[-1] if path else _ROOT, token)
            if edge not in self._tree:
                self._tree[edge] = next(self._free)
            path.append(self._tree[edge])
        return len(self._tree) - before

    def _batches(self, runs: list[Run]) -> Iterator[list[Run]]:
        """Keeps the order, as a run may read what an earlier one writes."""
        batch: list[Run] = []
        longest = 0
        for run in runs:
            longest = max(longest, len(run.ids))
            if batch and longest * (len(batch) + 1) > self._policy.room.tokens:
                yield batch
                batch, longest = [], len(run.ids)
            batch.append(run)
        yield batch
