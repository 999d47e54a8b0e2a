"""How far a verifier agrees with its teacher, on turns that both have judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose
from statistics import fmean
from typing import Any

from localrl.harness.verifier.tournament import win_rates
from localrl.records import Choice, Duel


@dataclass(frozen=True)
class Judged:
    """The teacher's and the student's choices at the same turn."""

    turn: int
    teacher: Choice
    student: Choice


def agreement(judged: Sequence[Judged], scored: bool) -> dict[str, Any]:
    """Overall and by turn, from 1. A verifier that only names the winner is not `scored`, so has no score error."""
    turns = sorted({one.turn for one in judged})
    by_turn = {str(turn): _figures([one for one in judged if one.turn == turn], scored) for turn in turns}
    return _figures(judged, scored) | {"by_turn": by_turn}


def _figures(judged: Sequence[Judged], scored: bool) -> dict[str, Any]:
    """An unreadable verdict has no score error, and disagrees. So does a tie where the teacher has a winner."""
    errors: list[float] = []
    pairs: list[bool] = []
    unreadable: list[bool] = []
    for one in judged:
        answers = dict(map(_by_pair, one.student.duels))
        for pair, wanted in map(_by_pair, one.teacher.duels):
            if wanted is None:
                continue
            given = answers[pair]
            unreadable.append(given is None)
            errors += [abs(a - b) for a, b in zip(given, wanted, strict=True)] if given and scored else []
            if wanted[0] != wanted[1]:
                pairs.append(given is not None and (given[0] - given[1]) * (wanted[0] - wanted[1]) > 0)
    return {
        "turns": len(judged),
        "duels": len(unreadable),
        "unreadable_share": _mean(unreadable),
        "score_error": _mean(errors),
        "pair_agreement": _mean(pairs),
        "choice_agreement": _mean([_is_best(one.teacher, one.student.chosen) for one in judged]),
        "usual_reply_agreement": _mean([_is_best(one.teacher, 0) for one in judged]),
    }


def _by_pair(duel: Duel) -> tuple[tuple[int, int], tuple[float, float] | None]:
    """With the lower index first, whichever was shown first."""
    if duel.first < duel.second:
        return (duel.first, duel.second), duel.scores
    return (duel.second, duel.first), duel.scores and (duel.scores[1], duel.scores[0])


def _is_best(teacher: Choice, index: int) -> bool:
    """Any candidate that ties for the teacher's best will do."""
    rates = win_rates(len(teacher.candidates), teacher.duels)
    return isclose(rates[index], max(rates))


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
