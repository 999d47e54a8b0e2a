"""A price on harness calls that were provably useless: an answer still in view, or a repeated commit or note."""

from pydantic import NonNegativeFloat

from localrl import Episode


def useless_calls(episodes: list[Episode], price: NonNegativeFloat = 0.1) -> list[list[float]]:
    return [[-price if turn.useless else 0.0 for turn in episode.turns] for episode in episodes]
