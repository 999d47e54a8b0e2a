"""A price on each action that is the same as the one before it, for at most `limit` of them."""

from itertools import pairwise

from pydantic import NonNegativeFloat, PositiveInt

from localrl import Episode


def repeats(episodes: list[Episode], price: NonNegativeFloat = 0.1, limit: PositiveInt = 10) -> list[float]:
    counts = [
        sum(a.action is not None and a.action == b.action for a, b in pairwise(e.standing_turns)) for e in episodes
    ]
    return [-price * min(count, limit) for count in counts]
