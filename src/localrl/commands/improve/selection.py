"""Chooses a round's examples from what the gates have kept."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from localrl.data.demand import Predictor, words
from localrl.data.gates.meaning import scores_of
from localrl.data.labels import Labels
from localrl.data.transcripts import Transcript, is_learned, masked, read_transcripts
from localrl.files import staged
from localrl.rollout.task_order import quotas

UNLABELLED = "other"
"""The capability of a conversation that has none of the environment's kinds."""


def kept_in(path: Path) -> Iterator[Transcript]:
    return (one for one in (read_transcripts(str(path)) if path.stat().st_size else ()) if isinstance(one, Transcript))


def select(
    kept: Path,
    shares: Mapping[str, float],
    budget: int,
    obstacle: Callable[[Transcript], str],
    predictor: Predictor,
    seed: int,
    out: Path,
) -> dict[str, Any]:
    """A capability that lacks examples leaves its quota unused, as filling it with others would undo the mixture.

    What is of no known capability has the share of one more, and what the others leave. `obstacle` says why a
    conversation cannot be learned, or nothing.
    """
    pools, left_out = defaultdict[str, list[str]](list), Counter[str]()
    for one in map(_proven, kept_in(kept)):
        if why := obstacle(one) if any(map(is_learned, one.messages)) else "no_success":
            left_out[why] += 1
        else:
            pools[one.labels.kind if one.labels.kind in shares else UNLABELLED].append(one.labels.id)
    weights = dict(shares) | ({UNLABELLED: 1 / len(shares)} if UNLABELLED in pools.keys() - shares.keys() else {})
    wanted = quotas(weights, budget)
    if UNLABELLED in wanted.keys() - shares.keys():
        spare = budget - sum(min(wanted[kind], len(pools[kind])) for kind in shares)
        wanted[UNLABELLED] = min(spare, len(pools[UNLABELLED]))
    rng = Random(seed)
    chosen = {kind: rng.sample(pools[kind], min(count, len(pools[kind]))) for kind, count in wanted.items()}
    ids = {id for group in chosen.values() for id in group}
    with staged(out) as scratch, scratch.open("w") as stream:
        for one in (_proven(one) for one in kept_in(kept) if one.labels.id in ids):
            print(json.dumps(replace(one, labels=_with_demand(one, predictor)).as_row()), file=stream)
    return {
        "learned_from": {kind: len(group) for kind, group in chosen.items()},
        "short": {kind: wanted[kind] - len(group) for kind, group in chosen.items() if len(group) < wanted[kind]},
        "left_out": {**left_out, "over_quota": sum(map(len, pools.values())) - len(ids)},
    }


def _proven(transcript: Transcript) -> Transcript:
    """Good feedback on one turn says nothing for the others. With none at all, the gates' judge has passed it."""
    return masked(transcript, lambda score: score is None, "unrated") if scores_of(transcript) else transcript


def _with_demand(transcript: Transcript, predictor: Predictor) -> Labels:
    """By the refitted router, which knows more than the one that served it."""
    labels, messages = transcript.labels, transcript.messages
    turns = [turn for turn in labels.turns if turn.start < len(messages)]
    demands = [predictor.demand(turn.features | words(messages[turn.start]["content"])) for turn in turns]
    return labels.model_copy(update={"demand": round(max(demands), 4)}) if demands else labels
