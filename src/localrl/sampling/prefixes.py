"""Gives each distinct prefix a slot, for as long as any sequence holds it."""

import heapq
from array import array
from collections.abc import Sequence
from typing import TypeAlias

Slots: TypeAlias = "array[int]"
"""A sequence's slots, a token each. It holds its last, which holds the one before."""
_ROOT = -1


class PrefixCache:
    """A reference-counted trie that maps token prefixes to slots of the KV pool."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, int], int] = {}  # (the parent's slot, token) -> slot
        self._edges: list[tuple[int, int]] = []
        self._holders: list[int] = []
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._slots)

    def follow(self, path: Slots, ids: Sequence[int]) -> None:
        """Extends the path by as many of the tokens as have slots already."""
        known, slot = array("q"), path[-1] if path else _ROOT
        for token in ids:
            if (slot, token) not in self._slots:
                break
            known.append(slot := self._slots[slot, token])
        if known:
            self._holders[slot] += 1
            if path:
                self._holders[path[-1]] -= 1
            path.extend(known)

    def extend(self, path: Slots, ids: Sequence[int]) -> int:
        """Returns how many of the tokens, all at the end, got a new slot. The lowest are used first."""
        before = len(self)
        for token in ids:
            edge = (path[-1] if path else _ROOT, token)
            if edge in self._slots:
                if path:
                    self._holders[path[-1]] -= 1
            elif self._free:
                self._slots[edge] = heapq.heappop(self._free)
                self._edges[self._slots[edge]] = edge
            else:
                self._slots[edge] = len(self._edges)
                self._edges.append(edge)
                self._holders.append(0)
            path.append(self._slots[edge])
            self._holders[path[-1]] += 1
        return len(self) - before

    def truncate(self, path: Slots, length: int) -> None:
        """Cuts the path to `length` tokens, and frees the slots that no other sequence holds."""
        if length >= len(path):
            return
        if length:
            self._holders[path[length - 1]] += 1
        for slot in reversed(path):
            self._holders[slot] -= 1
            if self._holders[slot]:
                break
            del self._slots[self._edges[slot]]
            heapq.heappush(self._free, slot)
        del path[length:]
