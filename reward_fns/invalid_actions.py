"""A price on each reply that held no action, was cut off, or was refused by the environment."""

from pydantic import NonNegativeFloat

from localrl import Episode


def invalid_actions(episodes: list[Episode], price: NonNegativeFloat = 0.1) -> list[float]:
    return [-price * sum(not turn.valid for turn in episode.turns) for episode in episodes]
