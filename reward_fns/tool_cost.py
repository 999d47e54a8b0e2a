"""A price on each call of your own tools, charged on its turn. `prices` sets it by name, and `price` for the rest.

Lost episodes pay nothing unless `on_losses` is set. Among losses, a price would favour the one that never tried.
"""

from pydantic import NonNegativeFloat

from localrl import Episode


def tool_cost(
    episodes: list[Episode],
    price: NonNegativeFloat = 0.05,
    prices: dict[str, NonNegativeFloat] | None = None,
    on_losses: bool = False,
) -> list[list[float]]:
    named = prices or {}
    return [
        [-sum(named.get(call.name, price) for call in turn.tool_calls) * (e.won or on_losses) for turn in e.turns]
        for e in episodes
    ]
