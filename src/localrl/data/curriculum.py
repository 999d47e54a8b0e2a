"""Orders examples in three stages of rising demand. It never weights the loss."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from random import Random

from localrl.data.conversations import Conversation
from localrl.data.demand import Predictor, features, words
from localrl.records import derive_seed

STAGES = 3


def demand_of(conversation: Conversation, predictor: Predictor) -> float:
    """That of its hardest user turn, unless its row says."""
    if conversation.demand is not None:
        return conversation.demand
    asked = [message["content"] for message in conversation.exchanges[-1][0] if message["role"] == "user"]
    tools = len(conversation.tools)
    return max((predictor.demand(features(text, tools, n) | words(text)) for n, text in enumerate(asked)), default=0.0)


def stages(demands: Sequence[float], reserve: float, seed: int) -> list[list[int]]:
    """Each index is in one. A share of the easiest third goes to the other two, so that easy work is not forgotten."""
    rng = Random(derive_seed(seed, "curriculum"))
    ranked = sorted(rng.sample(range(len(demands)), len(demands)), key=demands.__getitem__)
    bounds = [math.ceil(len(ranked) * stage / STAGES) for stage in range(STAGES + 1)]
    easy, middle, hard = (ranked[start:end] for start, end in pairwise(bounds))
    rng.shuffle(easy)
    saved = int(reserve * len(easy))
    return [easy[saved:], middle + easy[: saved // 2], hard + easy[saved // 2 : saved]]


def in_stages(groups: Sequence[Sequence[int]], count: int, seed: int) -> list[int]:
    """`count` indexes. Each stage has its share of them, so a short run also reaches the last."""
    sizes = list(accumulate(map(len, groups), initial=0))
    ends = [count * size // sizes[-1] for size in sizes]
    rng, order = Random(derive_seed(seed, "stages")), list[int]()
    for group, end in zip(groups, ends[1:], strict=True):
        while len(order) < end:
            order += rng.sample(group, len(group))[: end - len(order)]
    return order
