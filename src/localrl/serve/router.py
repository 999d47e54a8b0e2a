"""A pool of models in tiers, and which of them gets a user's turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from localrl.data.demand import Features, Predictor, features, tier_for, words
from localrl.recipe.serving import ROUTED
from localrl.rollout.requests import Agent


@dataclass(frozen=True)
class PoolModel:
    """One of the models that a server can answer with."""

    name: str
    tier: int
    agent: Agent
    """It is thread-safe, and answers every request."""


@dataclass(frozen=True)
class Route:
    """The model chosen for a turn, and the predicted demand behind the choice."""

    model: PoolModel
    demand: float
    features: Features


class Router:
    """Chooses a model of the pool for each user turn."""

    def __init__(self, models: Sequence[PoolModel], predictor: Predictor) -> None:
        self.models = sorted(models, key=lambda model: model.tier)
        self._predictor = predictor

    @property
    def names(self) -> list[str]:
        return [ROUTED] * (len(self.models) > 1) + [model.name for model in self.models]

    def route(self, asked: str, text: str, tools: int, earlier_turns: int) -> Route:
        """The model that was asked for by name, or else the lowest tier that meets the demand, or else the highest."""
        measured = features(text, tools, earlier_turns)
        demand = self._predictor.demand(measured | words(text))
        named = [model for model in self.models if model.name == asked]
        able = [model for model in self.models if model.tier >= tier_for(demand)]
        return Route((named or able or self.models[-1:])[0], demand, measured)
