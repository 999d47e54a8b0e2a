"""A price on harness calls that adjusts itself to hold `calls` an episode. Use it in place of `harness_cost`.

The price is a Lagrange multiplier. After each batch it moves by `rate` for each call over or under the budget, and
stays between 0 and `max_price`. So calls are never paid for, and a policy that needs fewer is left alone.
"""

from statistics import fmean

from pydantic import NonNegativeFloat, PositiveFloat

from localrl import Episode


def call_budget(
    episodes: list[Episode],
    state: dict[str, float],
    calls: NonNegativeFloat,
    rate: PositiveFloat = 0.02,
    start_price: NonNegativeFloat = 0.05,
    max_price: PositiveFloat = 0.5,
) -> list[list[float]]:
    price = state.get("price", min(start_price, max_price))
    excess = fmean(episode.harness_calls for episode in episodes) - calls
    state["price"] = min(max(price + rate * excess, 0.0), max_price)
    return [[-price if turn.harness and episode.won else 0.0 for turn in episode.turns] for episode in episodes]
