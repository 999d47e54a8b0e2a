"""The value of each call in a win, measured in hindsight. It costs forward passes, and no episodes.

A call's value is the log-probability that the next actions lose when it is cut out of their context. Calls are banned
on both sides, so that only the choice among actions counts, and not the model's habit of calling.
"""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch

from localrl.models.packing import segments
from localrl.models.passes import logprobs_of, within_memory
from localrl.models.policy import Policy
from localrl.records import Episode
from localrl.train.grpo.counterfactual import Counterfactual, Cut

HORIZON = 3
"""The actions that a call is judged by."""
_ABOUT_AS_WELL = 0.5
_TOO_LONG = -100.0
"""The log-probability of an action whose prompt no longer fits. A cut can bring a long turn back into the window."""

Prices = Mapping[int, float]
"""By a call's turn, as a share of what the win earned."""
_Query = tuple[Cut, Sequence[int]]
"""Asks for the log-probabilities at some turns, with some calls cut out."""
_Scores = dict[int, float]
_Review = Generator[list[_Query], list[_Scores], None]


def worth(value: float) -> float:
    """The chance that the model would have acted otherwise without the call, and so the most success that it adds."""
    return -math.expm1(-max(value, 0.0))


class Hindsight:
    """Measures what each harness call or read-only call in a win was worth, with the policy's own log-probs."""

    def __init__(self, policy: Policy, counterfactual: Counterfactual) -> None:
        self._policy, self._counterfactual = policy, counterfactual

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
    def logprobs(self, queries: Sequence[tuple[Episode, _Query]]) -> list[_Scores]:
        """For each query, by turn: that of an action with calls banned, or that of a call's argument."""
        policy, counterfactual = self._policy, self._counterfactual
        told = [counterfactual.tokens(episode, cut, turns) for episode, (cut, turns) in queries]
        sequences = [segment for turns in told for segment in segments(turns.values())]
        scored = [e.turns[number] for (e, _), turns in zip(queries, told, strict=True) for number in turns]
        bans = [counterfactual.bans(turn) for turn in scored]
        scores: Iterable[torch.Tensor] = ()
        if sequences:
            banned = np.concatenate(bans)
            flat = within_memory(policy, sequences, lambda parts: logprobs_of(policy, parts, banned=banned))
            scores = flat.cpu().split([len(ban) for ban in bans])
        sums = (float(score[counterfactual.start(turn) :].sum()) for turn, score in zip(scored, scores, strict=True))
        return [
            {turn: next(sums) if turn in fitting else _TOO_LONG for turn in turns}
            for (_, (_, turns)), fitting in zip(queries, told, strict=True)
        ]


def review_calls(episode: Episode, prices: Prices) -> _Review:
    """Yields what it needs to know. Each call is first cut alone."""
    valid = [number for number, turn in enumerate(episode.turns) if turn.valid and number > min(prices)]
    actions = [number for number in valid if not episode.turns[number].is_optional]
    judged_by = {call: [number for number in actions if number > call][:HORIZON] for call in prices}
    near = [number for number in valid if number <= max(judged_by[max(prices)], default=math.inf)]
    played, *without = yield [(Cut(), near), *((Cut({call}), judged_by[call]) for call in prices)]
    for call, scores in zip(prices, without, strict=True):
        turn = episode.turns[call]
        turn.value = _gain(played, scores, judged_by[call])
        turn.needless = worth(turn.value) < prices[call]
    yield from _restore(episode, prices, valid, played)


def _restore(episode: Episode, prices: Prices, valid: list[int], played: _Scores) -> _Review:
    """Cuts all the needless calls at once, and brings back any that the rest of the episode then misses.

    Two calls that say the same are each needless alone, and an answer may be used much later, or by another call.
    """
    while cut := Cut(call for call in prices if episode.turns[call].needless):
        later = [number for number in valid if number > min(cut) and number not in cut]
        more, pruned = yield [(Cut(), [number for number in later if number not in played]), (cut, later)]
        played |= more
        windows = [later[start : start + HORIZON] for start in range(len(later))]
        drops = [(_gain(played, pruned, window), window) for window in windows]
        hurt = {c: [w for drop, w in drops if c < w[-1] and worth(drop) >= prices[c]] for c in sorted(cut)}
        if not (suspects := [call for call in hurt if hurt[call]]):
            return
        restored = yield [(cut - {call}, sorted(set().union(*hurt[call]))) for call in suspects]
        gains = {
            call: max(_gain(scores, pruned, window) for window in hurt[call])
            for call, scores in zip(suspects, restored, strict=True)
        }
        if not (missed := _missed(gains, max(drops)[0], prices)):
            return
        for call, value in missed.items():
            episode.turns[call].value, episode.turns[call].needless = value, False


def _missed(gains: dict[int, float], drop: float, prices: Prices) -> dict[int, float]:
    """The call to bring back, with its value. Of those that do about as well it is the first, which the others echo.

    If none repays its price alone, they may together.
    """
    if paying := {call: gain for call, gain in gains.items() if worth(gain) >= prices[call]}:
        first = min(call for call, gain in paying.items() if gain >= _ABOUT_AS_WELL * max(paying.values()))
        return {first: paying[first]}
    return dict.fromkeys(gains, drop) if worth(drop) >= sum(prices[call] for call in gains) else {}


def _gain(better: _Scores, worse: _Scores, turns: Sequence[int]) -> float:
    return sum(better[number] - worse[number] for number in turns)
