"""Decides which sequences hold slots of the KV pool, which wait, and which are evicted and prefilled again later.

As in vLLM, the first to come is served first and evicted last. Here that is the episode and not the request, since an
episode comes back for its cache on each turn.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from localrl.sampling.pool_size import HEADROOM
from localrl.sampling.prefixes import PrefixCache, Slots
from localrl.sampling.protocol import Prompt

_PATIENCE = 64
"""For this many steps, a sequence that is away keeps its slots from those that wait. A served one may never return."""


@dataclass(eq=False)
class Allocation:
    """The slots of one sequence, and its claim to them."""

    rank: int
    """The order in which its episode arrived."""
    admitted: bool
    last_seen: int
    path: Slots = field(default_factory=lambda: array("q"))


class BlockManager:
    """Shares a pool of `capacity` slots, of one token each, among sequences."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.prefixes = PrefixCache()
        self.live: dict[Prompt, Allocation] = {}
        self._ended: dict[Prompt, Allocation] = {}
        self._scheduled: set[Allocation] = set()
        self._ranks = count()
        self._step = 0

    def begin_step(self, prompts: Sequence[Prompt], most_sequences: float) -> list[Prompt]:
        """Returns the prompts in the order in which to offer them slots."""
        self._step += 1
        self._scheduled.clear()
        if new := [prompt for prompt in prompts if prompt not in self.live]:
            self._add(new, most_sequences)
        for prompt in prompts:
            self.live[prompt].last_seen = self._step
        return sorted(prompts, key=lambda prompt: self.live[prompt].rank)

    def reserve(self, own: Allocation, tokens: int, at_any_cost: bool = False) -> bool:
        """Makes room for `tokens` more, if it can. The sequence is then not evicted in this step.

        One that is admitted evicts those that came later, and one that waits only those that have long been away.
        `at_any_cost` is for when nothing else can run: it evicts any, and goes over the capacity if it must.
        """
        limit = self.capacity * (1 if own.admitted else 1 - HEADROOM) - tokens
        if len(self.prefixes) > limit:
            for other in self._eviction_order(own):
                if not (at_any_cost or self._is_stale(other) or (own.admitted and other.rank > own.rank)):
                    break
                self._evict(other)
                if len(self.prefixes) <= limit:
                    break
        if len(self.prefixes) > limit and not at_any_cost:
            return False
        own.admitted = True
        self._scheduled.add(own)
        return True

    def end(self, prompt: Prompt) -> None:
        """Its slots stay, for the episode's next turn."""
        self._ended[prompt] = self.live.pop(prompt)

    def evict_all(self) -> None:
        for allocation in self._allocations():
            self._evict(allocation)

    def _add(self, new: list[Prompt], most_sequences: float) -> None:
        """New prompts take hold of what is cached of them, before the rest is freed."""
        earlier = {id(prompt.episode): one for prompt, one in (self._ended | self.live).items() if prompt.episode}
        for prompt in new:
            before = earlier.get(id(prompt.episode))
            rank, admitted = (before.rank, before.admitted) if before else (next(self._ranks), False)
            self.live[prompt] = Allocation(rank, admitted, self._step)
            self.prefixes.follow(self.live[prompt].path, prompt.ids[:-1])
        going_on = {(id(prompt.episode), prompt.role) for prompt in new}
        for prompt in list(self._ended):
            if prompt.episode is None or prompt.episode.ending or (id(prompt.episode), prompt.role) in going_on:
                self._evict(self._ended.pop(prompt))
        while self._ended and len(self.live) + len(self._ended) > most_sequences:
            self._evict(self._ended.pop(next(iter(self._ended))))

    def _eviction_order(self, own: Allocation) -> list[Allocation]:
        """First those of episodes that are over or long away, the oldest first. Then the latest to arrive."""
        for prompt, allocation in self._ended.items():
            if prompt.episode is None or prompt.episode.ending:
                allocation.last_seen = -_PATIENCE
        others = [one for one in self._allocations() if one.path and one is not own and one not in self._scheduled]
        return sorted(others, key=lambda one: (0, one.last_seen) if self._is_stale(one) else (1, -one.rank))

    def _is_stale(self, allocation: Allocation) -> bool:
        return self._step - allocation.last_seen > _PATIENCE

    def _allocations(self) -> Iterable[Allocation]:
        return (*self.live.values(), *self._ended.values())

    def _evict(self, allocation: Allocation) -> None:
        self.prefixes.truncate(allocation.path, 0)
        allocation.admitted = False
