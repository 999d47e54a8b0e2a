"""Predicts how able a model a user's turn needs, as a sum of weighted features. Tier t is for a demand of up to t."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from localrl.errors import InputError
from localrl.files import read_json, write_json
from localrl.recipe.serving import TIERS

FORMAT = 1
PRIOR = {"always": 0.4, "length": 0.35, "code": 0.7, "tools": 0.25, "earlier_turns": 0.15}
_SLOPE, _AT_PAR = 4.0, math.log(4)
"""A tier succeeds four times in five where the demand equals it, and each tier more adds 4 to the log odds."""
_PULL = 0.5
"""How strongly a fit is held to the prior."""
_FEWEST_USES, _MOST_WORDS = 3, 2000
_CODE = re.compile(r"```|Traceback \(most recent|^[ \t]{0,40}(?:def|class|function|import|#include) ", re.MULTILINE)

Features = dict[str, float]


def features(text: str, tools: int, earlier_turns: int) -> Features:
    return {
        "always": 1.0,
        "length": math.log2(1 + len(text.split()) / 25),
        "code": float(bool(_CODE.search(text))),
        "tools": math.log2(1 + tools),
        "earlier_turns": math.log2(1 + earlier_turns),
    }


def words(text: str) -> Features:
    """They have no weight until a fit gives them one. Those of a long text count for less each."""
    found = dict.fromkeys(re.findall(r"\b[^\W\d_]{2,24}\b", text.lower()))
    return {f"word:{word}": min(1.0, 4 / math.sqrt(len(found))) for word in found}


def tier_for(demand: float) -> int:
    return min(max(math.ceil(demand), 1), TIERS)


@dataclass(frozen=True)
class RatedTurn:
    """A served turn's features, the tier that answered it, and its feedback score."""

    features: Features
    tier: int
    score: float


@dataclass(frozen=True)
class Predictor:
    """A linear model of how able a model a user's turn needs."""

    weights: dict[str, float]

    @classmethod
    def load(cls, path: str | Path | None) -> "Predictor":
        if path is None:
            return cls(PRIOR)
        weights = read_json(Path(path), FORMAT).get("weights")
        try:
            return cls(TypeAdapter(dict[str, FiniteFloat]).validate_python(weights))
        except ValidationError:
            raise InputError(f"{path} is not a router: its 'weights' must give a number for each feature.") from None

    def save(self, path: Path) -> None:
        write_json(path, FORMAT, {"weights": self.weights})

    def demand(self, features: Features) -> float:
        return sum(self.weights.get(name, 0.0) * value for name, value in features.items())

    def log_loss(self, outcomes: Sequence[RatedTurn]) -> float:
        total = 0.0
        for outcome in outcomes:
            odds = _SLOPE * (outcome.tier - self.demand(outcome.features)) + _AT_PAR
            total += max(odds, 0) + math.log1p(math.exp(-abs(odds))) - outcome.score * odds
        return total / len(outcomes)

    @classmethod
    def fit(cls, outcomes: Sequence[RatedTurn]) -> "Predictor":
        """Logistic regression of success on the tier less the demand. So a turn need only have met one tier."""
        import numpy as np
        from scipy import optimize, sparse, special

        uses = Counter(name for outcome in outcomes for name in outcome.features if name not in PRIOR)
        names = [*PRIOR, *(name for name, count in uses.most_common(_MOST_WORDS) if count >= _FEWEST_USES)]
        column = {name: index for index, name in enumerate(names)}
        table = sparse.lil_array((len(outcomes), len(names)))
        for row, outcome in enumerate(outcomes):
            for name in outcome.features.keys() & column.keys():
                table[row, column[name]] = outcome.features[name]
        table, prior = table.tocsr(), np.array([PRIOR.get(name, 0.0) for name in names])
        tiers, scores = np.array([one.tier for one in outcomes]), np.array([one.score for one in outcomes])

        def cost(weights: Any) -> tuple[float, Any]:
            odds, drift = _SLOPE * (tiers - table @ weights) + _AT_PAR, weights - prior
            loss = (np.logaddexp(0, odds) - scores * odds).sum() + _PULL * drift @ drift
            return loss, _SLOPE * table.T @ (scores - special.expit(odds)) + 2 * _PULL * drift

        weights = optimize.minimize(cost, prior, jac=True, method="L-BFGS-B").x
        return cls({name: round(float(weight), 4) for name, weight in zip(names, weights, strict=True)})
