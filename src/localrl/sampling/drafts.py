"""Guesses the next tokens of a reply, so that one forward pass can sample several (speculative decoding).

A draft only says which positions the pass computes. Each token is still drawn from the model's own distribution with
the reply's own random number, and the positions after a wrong guess are dropped. So a draft cannot change a reply.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

LONGEST_DRAFT = 8
_MATCH_LENGTHS = (8, 4, 3, 2, 1)
_MOST_ENTRIES = 100_000
"""A server's tables start again at this size."""


def as_text(ids: Iterable[int]) -> str:
    """A character for each token, as strings are quick to search."""
    return "".join(map(chr, ids))


class _Guess(NamedTuple):
    token: str
    kind: str
    """Its source and the length of its match."""
    case: str
    """Its kind and the token before it."""


class Drafter:
    """Drafts from n-grams of the context and of earlier replies, and learns how often each kind of guess is right."""

    def __init__(self, least_chance: float) -> None:
        """A draft ends where the chance that all of it is right would fall below `least_chance`."""
        self._least_chance = least_chance
        self._followers: dict[str, Counter[str]] = {}
        self._tries, self._hits = Counter[str](), Counter[str]()

    def draft(self, context: str, most: int, stop_ids: frozenset[int]) -> list[int]:
        """Leaves out a stop token, as nothing is sampled after one."""
        ids, chance = list[int](), 1.0
        while len(ids) < min(most, LONGEST_DRAFT) and (guesses := self._guesses(context)):
            best = max(guesses, key=self._chance)
            chance *= self._chance(best)
            if chance < self._least_chance or ord(best.token) in stop_ids:
                break
            ids.append(ord(best.token))
            context += best.token
        return ids

    def learn(self, context: str, sampled: Sequence[int]) -> None:
        if len(self._followers) + len(self._tries) > _MOST_ENTRIES:
            self._followers, self._tries, self._hits = {}, Counter(), Counter()
        for token in as_text(sampled):
            for guess in self._guesses(context):
                for key in (guess.kind, guess.case):
                    self._tries[key] += 1
                    self._hits[key] += guess.token == token
            for length in _MATCH_LENGTHS:
                self._followers.setdefault(context[-length:], Counter())[token] += 1
            context += token

    def _guesses(self, context: str) -> list[_Guess]:
        """What followed the longest match of the context's end: last in the context, and most often in replies."""
        guesses = []
        for length in _MATCH_LENGTHS:
            if (at := context.rfind(context[-length:], 0, -1)) >= 0:
                guesses.append(_Guess(context[at + length], f"c{length}", f"c{length}{context[-1]}"))
                break
        for length in _MATCH_LENGTHS:
            if followers := self._followers.get(context[-length:]):
                token = max(followers, key=followers.__getitem__)
                kind = f"r{length}{4 * followers[token] // (followers.total() + 1)}"
                guesses.append(_Guess(token, kind, kind + context[-1]))
                break
        return guesses

    def _chance(self, guess: _Guess) -> float:
        """The hit rate of its case, with that of its kind as the prior. It starts at 0, so drafts must be earned."""
        prior = self._hits[guess.kind] / (self._tries[guess.kind] + 2)
        return (self._hits[guess.case] + prior) / (self._tries[guess.case] + 1)
