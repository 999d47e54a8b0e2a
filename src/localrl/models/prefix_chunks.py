"""Divides a prefix tree that is too large for one pass, without computing any token twice.

A prefix chunk holds tokens that several branches share. It is computed once, and they read its keys and values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

import numpy as np

from localrl.models.packing import HEADROOM, Ints, Pack, Segment, common_prefix, pack

_SHORTEST_PREFIX = 24
"""A pass costs more than computing so few tokens again."""
_GROWTH = 8
"""A prefix chunk copies the keys before it, so it must add at least an eighth to them. That bounds the depth."""


@dataclass(frozen=True)
class Chunk:
    """The tokens of one forward pass, and the chunks that continue from them."""

    pack: Pack
    entries: Ints
    """Where its targets stand among those of all sequences."""
    branches: list["Chunk"] = field(default_factory=list)
    """They follow the pack, which is then one run of tokens."""

    def walk(self) -> Iterator["Chunk"]:
        yield self
        for branch in self.branches:
            yield from branch.walk()

    @property
    def held(self) -> int:
        """The most tokens whose activations are in memory at once."""
        return self.pack.ids.size + max((branch.held for branch in self.branches), default=0)


def separate_chunks(sequences: Sequence[Segment], budget: int, share: bool) -> list[Chunk]:
    """For attention that cannot read another pass's keys."""
    offsets = np.cumsum([0, *(len(sequence.trained) for sequence in sequences)])
    packs = pack(sequences, budget, share)
    return [Chunk(one, np.concatenate([np.arange(*offsets[i : i + 2]) for i in one.members])) for one in packs]


def shared_chunks(sequences: Sequence[Segment], budget: int) -> list[Chunk]:
    """A chunk and its prefix chunks hold at most `budget` tokens, or a quarter more than their longest sequence."""
    divider = _Divider(sequences, budget)
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].ids[:-1].astype(">u8").tobytes())
    return divider.divide(order, 0)


class _Divider:
    """Members are sequences in sorted order, which share their tokens before `start`."""

    def __init__(self, sequences: Sequence[Segment], budget: int) -> None:
        self._sequences = sequences
        self._budget = budget
        self._keys = [sequence.ids[:-1] for sequence in sequences]
        self._offsets = np.cumsum([0, *(len(sequence.trained) for sequence in sequences)])

    def divide(self, members: list[int], start: int) -> list[Chunk]:
        chunks, together = [], list[int]()
        for branch, stop in self._branches(members, start):
            if stop:
                rest = [member for member in branch if len(self._keys[member]) > stop]
                chunks.append(replace(self._chunk(branch, start, stop), branches=self.divide(rest, stop)))
                continue
            if together and not self._fits(together + branch):
                chunks.append(self._chunk(together, start))
                together = []
            together += branch
        return chunks + ([self._chunk(together, start)] if together else [])

    def _branches(self, members: list[int], start: int) -> Iterator[tuple[list[int], int | None]]:
        """Sets of members that fit in a pass, or else that share a prefix chunk, with the place where it ends."""
        if not members:
            return
        if self._fits(members):
            yield members, None
            return
        fork = common_prefix(self._keys[members[0]], self._keys[members[-1]])
        if fork - start >= max(_SHORTEST_PREFIX, start // _GROWTH):
            yield members, fork
        else:
            for _, branch in groupby(members, lambda member: self._keys[member][fork : fork + 1].tobytes()):
                yield from self._branches(list(branch), start)

    def _fits(self, members: list[int]) -> bool:
        keys = [self._keys[member] for member in members]
        size = len(keys[0]) + sum(len(key) - common_prefix(before, key) for before, key in pairwise(keys))
        return size <= max(self._budget, HEADROOM * max(map(len, keys)))

    def _chunk(self, members: list[int], start: int, stop: int | None = None) -> Chunk:
        pieces, entries = [], []
        for member in members:
            sequence = self._sequences[member]
            ids = sequence.ids[start : stop and stop + 1]
            inside = np.flatnonzero((sequence.trained > start) & (sequence.trained < start + len(ids)))
            pieces.append(replace(sequence, ids=ids, trained=sequence.trained[inside] - start))
            entries.append(self._offsets[member] + inside)
        (packed,) = pack(pieces, 2**62, share=True)
        in_order = np.concatenate([entries[index] for index in packed.members])
        return Chunk(replace(packed, positions=packed.positions + start), in_order)
