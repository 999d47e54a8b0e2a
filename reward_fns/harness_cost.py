"""A price on each harness call, charged on its turn. GRPO cuts the calls of a win that were worth less than this.

Lost episodes pay nothing unless `on_losses` is set. Among losses, a price would favour the one that never asked.
"""

from pydantic import NonNegativeFloat

from localrl import Episode


def harness_cost(episodes: list[Episode], price: NonNegativeFloat = 0.05, on_losses: bool = False) -> list[list[float]]:
    return [[-price if turn.harness and (e.won or on_losses) else 0.0 for turn in e.turns] for e in episodes]
