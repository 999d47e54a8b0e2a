"""Chooses a round's examples from what the gates have kept."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from localrl.data.demand import Predictor, words
from localrl.data.labels import Labels
from localrl.data.mixture import quotas
from localrl.data.transcripts import Transcript, read_transcripts
from localrl.files import staged

UNLABELLED = "other"
"""The capability of a conversation that has none of the environment's kinds."""


def kept_in(path: Path) -> Iterator[Transcript]:
    return (one for one in (read_transcripts(str(path)) if path.stat().st_size else ()) if isinstance(one, Transcript))


def select(
    kept: Path,
    shares: Mapping[str, float],
    budget: int,
    learned: Collection[str],
    predictor: Predictor,
    seed: int,
    out: Path,
) -> dict[str, Any]:
    """A capability that lacks examples leaves its quota unused, as filling it with others would undo the mixture.

    What is of no known capability has the share of one more.
    """
    pools, known = defaultdict[str, list[str]](list), 0
    for labels in (one.labels for one in kept_in(kept)):
        known += labels.id in learned
        if labels.id not in learned:
            pools[labels.kind if labels.kind in shares else UNLABELLED].append(labels.id)
    weights = dict(shares) | ({UNLABELLED: 1 / len(shares)} if UNLABELLED in pools.keys() - shares.keys() else {})
    wanted = quotas(weights if pools.keys() & shares.keys() else {UNLABELLED: 1}, budget)
    rng = Random(seed)
    chosen = {kind: rng.sample(pools[kind], min(count, len(pools[kind]))) for kind, count in wanted.items()}
    ids = {id for group in chosen.values() for id in group}
    with staged(out) as scratch, scratch.open("w") as stream:
        for one in (one for one in kept_in(kept) if one.labels.id in ids):
            print(json.dumps(replace(one, labels=_with_demand(one, predictor)).as_row()), file=stream)
    return {
        "learned_from": {kind: len(group) for kind, group in chosen.items()},
        "short": {kind: wanted[kind] - len(group) for kind, group in chosen.items() if len(group) < wanted[kind]},
        "left_out": {"already_learned": known, "over_quota": sum(map(len, pools.values())) - len(ids)},
    }


def _with_demand(transcript: Transcript, predictor: Predictor) -> Labels:
    """By the refitted router, which knows more than the one that served it."""
    labels, messages = transcript.labels, transcript.messages
    turns = [turn for turn in labels.turns if turn.start < len(messages)]
    demands = [predictor.demand(turn.features | words(messages[turn.start]["content"])) for turn in turns]
    return labels.model_copy(update={"demand": round(max(demands), 4)}) if demands else labels
