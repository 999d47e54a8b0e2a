"""A price on each harness call.

Lost episodes pay nothing unless `on_losses` is set. Among losses, a price would favour the one that never asked.
"""

from pydantic import NonNegativeFloat

from localrl import Episode


def harness_cost(episodes: list[Episode], price: NonNegativeFloat = 0.05, on_losses: bool = False) -> list[float]:
    return [-price * episode.harness_calls if episode.won or on_losses else 0.0 for episode in episodes]
