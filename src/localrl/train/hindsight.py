"""The value of each call in a win, measured in hindsight. It costs forward passes, and no episodes.

A call's value is the log-probability that the next actions lose when it is cut out of their context. Calls are banned
on both sides, so that only the choice among actions counts, and not the model's habit of calling.
"""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch

from localrl.models.policy import Policy
from localrl.records import Episode
from localrl.train.packing import segments
from localrl.train.passes import logprobs_of, within_memory
from localrl.train.retelling import Cut, Retelling

HORIZON = 3
"""The actions that a call is judged by."""
_TOO_LONG = -100.0
"""The log-probability of an action whose prompt no longer fits. A cut can bring a long turn back into the window."""

Prices = Mapping[int, float]
"""By a call's turn, as a share of what the win earned."""
_Query = tuple[Cut, Sequence[int]]
"""Asks for the log-probabilities of the actions at some turns, with some calls cut out."""
_Review = Generator[list[_Query], list[dict[int, float]], None]


def worth(value: float) -> float:
    """The chance that the model would have acted otherwise without the call, and so the most success that it adds."""
    return -math.expm1(-max(value, 0.0))


class Hindsight:
    def __init__(self, policy: Policy, retelling: Retelling) -> None:
        self._policy, self._retelling = policy, retelling

    def review(self, wins: Iterable[tuple[Episode, Prices]]) -> None:
        """Gives each priced call its `value`, and marks it `needless` if it was worth less than its price.

        The wins are reviewed side by side, so that what they have in common is computed once in each round.
        """
        reviews = [(episode, review_calls(episode, prices)) for episode, prices in wins if prices]
        waiting = [(episode, review, next(review)) for episode, review in reviews]
        while waiting:
            answers = iter(self.logprobs([(episode, query) for episode, _, queries in waiting for query in queries]))
            asked, waiting = waiting, []
            for episode, review, queries in asked:
                with suppress(StopIteration):
                    waiting.append((episode, review, review.send([next(answers) for _ in queries])))

    @torch.no_grad()
    def logprobs(self, queries: Sequence[tuple[Episode, _Query]]) -> list[dict[int, float]]:
        """For each query, by turn, with calls banned."""
        policy, retelling = self._policy, self._retelling
        told = [retelling.tokens(episode, cut, turns) for episode, (cut, turns) in queries]
        sequences = [segment for turns in told for segment in segments(turns.values())]
        bans = [retelling.bans(e.turns[turn]) for (e, _), turns in zip(queries, told, strict=True) for turn in turns]
        scores: Iterable[torch.Tensor] = ()
        if sequences:
            banned = np.concatenate(bans)
            flat = within_memory(policy, sequences, lambda parts: logprobs_of(policy, parts, banned=banned))
            scores = flat.cpu().split([len(ban) for ban in bans])
        sums = (float(score.sum()) for score in scores)
        return [
            {turn: next(sums) if turn in fitting else _TOO_LONG for turn in turns}
            for (_, (_, turns)), fitting in zip(queries, told, strict=True)
        ]


def review_calls(episode: Episode, prices: Prices) -> _Review:
    """Yields what it needs to know. Each call is first cut alone."""
    actions = [number for number, turn in enumerate(episode.turns) if turn.valid and not turn.harness]
    judged_by = {call: [number for number in actions if number > call][:HORIZON] for call in prices}
    near = [number for number in actions if min(prices) < number <= max(judged_by[max(prices)], default=math.inf)]
    played, *without = yield [(Cut(), near), *((Cut({call}), judged_by[call]) for call in prices)]
    for call, scores in zip(prices, without, strict=True):
        _judge(episode, call, sum(played[number] - score for number, score in scores.items()), prices)
    yield from _restore(episode, prices, actions, played)


def _restore(episode: Episode, prices: Prices, actions: list[int], played: dict[int, float]) -> _Review:
    """Cuts all the needless calls at once, and brings back any that the rest of the episode then misses.

    Two calls that say the same are each needless alone, and an answer may be used long after it was given.
    """
    while cut := Cut(call for call in prices if episode.turns[call].needless):
        later = [number for number in actions if number > min(cut)]
        more, pruned = yield [(Cut(), [number for number in later if number not in played]), (cut, later)]
        played |= more
        windows = [later[start : start + HORIZON] for start in range(len(later))]
        drops = [(sum(played[number] - pruned[number] for number in window), window) for window in windows]
        drop, worst = max(drops, default=(0.0, []))
        suspects = [call for call in sorted(cut) if worth(drop) >= prices[call] and call < worst[-1]]
        if not suspects:
            return
        restored = yield [(cut - {call}, worst) for call in suspects]
        gains = [sum(scores[number] - pruned[number] for number in worst) for scores in restored]
        gain, best = max(zip(gains, suspects, strict=True))
        if worth(gain) < prices[best]:
            return
        _judge(episode, best, gain, prices)


def _judge(episode: Episode, call: int, value: float, prices: Prices) -> None:
    episode.turns[call].value, episode.turns[call].needless = value, worth(value) < prices[call]
