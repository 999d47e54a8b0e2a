"""Pairs candidates for a verifier's duels, and ranks them by the results."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from localrl.harness.verifier.questions import TOP
from localrl.records import Duel

Pair = tuple[int, int]


def all_pairs(order: Sequence[int]) -> list[Pair]:
    return balanced(list(combinations(order, 2)))


def ring(order: Sequence[int]) -> list[Pair]:
    """Each is shown first once, and second once. Two candidates meet only once."""
    pairs = list(zip(order, [*order[1:], order[0]], strict=True))
    return pairs if len(order) > 2 else pairs[:1]


def against_pivots(order: Sequence[int], pivots: Sequence[int], played: Sequence[Duel]) -> list[Pair]:
    """Each pivot meets every candidate that it has not met."""
    met = {frozenset((duel.first, duel.second)) for duel in played}
    return balanced([pair for pair in combinations(order, 2) if set(pair) & set(pivots) and frozenset(pair) not in met])


def balanced(pairs: list[Pair]) -> list[Pair]:
    """Turns pairs round, so that each candidate is first as often as second, give or take one.

    It walks along the pairs. A walk leaves a candidate as often as it enters, except at its two ends, and one that
    starts at a candidate with an odd number of pairs left ends at another.
    """
    left, result = list(pairs), []
    while left:
        counts = Counter(member for pair in left for member in pair)
        at = next((member for member, count in counts.items() if count % 2), left[0][0])
        while pair := next((pair for pair in left if at in pair), None):
            left.remove(pair)
            result.append((at, at := pair[pair[0] == at]))
    return result


def win_rates(count: int, duels: Sequence[Duel]) -> list[float]:
    """A duel is worth from 0 to 1 to each side, by its margin. An unreadable one is left out."""
    shares: list[list[float]] = [[] for _ in range(count)]
    for duel in duels:
        if duel.scores:
            margin = (duel.scores[0] - duel.scores[1]) / (2 * TOP)
            shares[duel.first].append(0.5 + margin)
            shares[duel.second].append(0.5 - margin)
    return [fmean(own) if own else 0.5 for own in shares]


def ranked(values: Sequence[float]) -> list[int]:
    """Best first. Among equals the earlier comes first, so with no verdict at all the usual reply wins."""
    return sorted(range(len(values)), key=lambda index: -round(values[index], 9))
