"""A price on each token that the model read or wrote, counting once what a turn shares with the one before.

Lost episodes pay nothing unless `on_losses` is set. Among losses, a price would favour the one that gave up first.
"""

from pydantic import NonNegativeFloat

from localrl import Episode


def token_cost(episodes: list[Episode], price: NonNegativeFloat = 2e-5, on_losses: bool = False) -> list[float]:
    return [-price * episode.token_count if episode.won or on_losses else 0.0 for episode in episodes]
