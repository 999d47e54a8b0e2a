"""Lays token sequences out for a forward pass: as one prefix tree, or as padded rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from localrl.records import Tokens

Ints = NDArray[np.int64]

HEADROOM = 1.25
"""How far a tree may outgrow a sequence that fills the budget. With none, each branch would repeat its whole prefix."""


@dataclass(frozen=True)
class Segment:
    """One token sequence, which ends with a reply."""

    ids: Ints
    trained: Ints
    """The positions of the replies' tokens."""
    turns: range
    """The turns whose replies it holds."""


@dataclass(frozen=True)
class Pack:
    """The inputs and targets of one forward pass."""

    ids: Ints  # [rows, length]
    positions: Ints  # [rows, length]
    subtree_ends: Ints | None
    """[length]. Token j is seen by tokens j up to `subtree_ends[j]`. None where plain causal attention is right."""
    sources: Ints
    """[targets]. For each trained token, the place in the flattened ids that predicts it."""
    targets: Ints
    members: list[int]
    """Which segments it holds, in the order of their targets."""


def segments(turns: Iterable[Tokens]) -> list[Segment]:
    """Joins a turn to the one before only if its prompt begins with exactly that turn's prompt and reply."""
    result: list[Segment] = []
    ids: list[int] = []
    trained: list[int] = []
    first = number = 0
    for number, turn in enumerate(turns):
        if turn.kept < len(ids):
            result.append(Segment(np.array(ids), np.array(trained), range(first, number)))
            trained, first = [], number
        ids[turn.kept :] = turn.added
        trained += range(len(ids), len(ids) + len(turn.reply))
        ids += turn.reply
    return [*result, Segment(np.array(ids), np.array(trained), range(first, number + 1))] if trained else result


def pack(sequences: Sequence[Segment], budget: int, share: bool, one_target_each: bool = False) -> Iterator[Pack]:
    """Packs of at most `budget` tokens. A longer sequence is never cut, and its pack grows to hold it.

    With `one_target_each`, a token that predicts a trained token is not shared, so targets fit in a row of labels.
    """
    return _trees(sequences, budget, one_target_each) if share else _rows(sequences, budget)


def _rows(sequences: Sequence[Segment], budget: int) -> Iterator[Pack]:
    order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index].ids))
    while order:
        width = len(sequences[order[0]].ids) - 1
        rows = max(budget // width, 1)
        members, order = order[:rows], order[rows:]
        # Padding goes on the right, where no real token can see it, whatever kind of attention a layer has.
        ids = np.stack([np.pad(sequences[i].ids[:-1], (0, width + 1 - len(sequences[i].ids))) for i in members])
        sources = np.concatenate([row * width + sequences[i].trained - 1 for row, i in enumerate(members)])
        positions = np.tile(np.arange(width), (len(members), 1))
        yield Pack(ids, positions, None, sources, _targets(sequences, members), members)


def _trees(sequences: Sequence[Segment], budget: int, one_target_each: bool) -> Iterator[Pack]:
    """In sorted order, a sequence shares the most with the one before it, and tokens come out depth first."""
    keys = [sequence.ids[:-1].copy() for sequence in sequences]
    for index, key in enumerate(keys if one_target_each else ()):
        key[sequences[index].trained - 1] = -1 - index
    branches: list[tuple[int, int]] = []  # (segment, tokens shared with the one before)
    size = 0
    for index in sorted(range(len(keys)), key=lambda index: keys[index].astype(">u8").tobytes()):
        shared = common_prefix(keys[branches[-1][0]], keys[index]) if branches else 0
        limit = max(budget, HEADROOM * len(keys[index]))
        if branches and shared < len(keys[index]) and size + len(keys[index]) - shared > limit:
            yield _tree(sequences, branches, size)
            branches, size, shared = [], 0, 0
        branches.append((index, shared))
        size += len(keys[index]) - shared
    if branches:
        yield _tree(sequences, branches, size)


def _tree(sequences: Sequence[Segment], branches: list[tuple[int, int]], size: int) -> Pack:
    ids, positions, ends = (np.zeros(size, dtype=np.int64) for _ in range(3))
    path = np.zeros(0, dtype=np.int64)
    sources = []
    used = 0
    for index, shared in branches:
        tokens = sequences[index].ids[shared:-1]
        nodes = used + np.arange(len(tokens))
        used += len(tokens)
        ids[nodes], positions[nodes] = tokens, shared + np.arange(len(tokens))
        path = np.concatenate([path[:shared], nodes])
        ends[path] = used
        sources.append(path[sequences[index].trained - 1])
    members = [index for index, _ in branches]
    subtree_ends = None if (ends == size).all() else ends
    return Pack(
        ids[None], positions[None], subtree_ends, np.concatenate(sources), _targets(sequences, members), members
    )


def _targets(sequences: Sequence[Segment], members: list[int]) -> Ints:
    return np.concatenate([sequences[index].ids[sequences[index].trained] for index in members])


def common_prefix(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
