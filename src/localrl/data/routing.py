"""Refits the router's predictor to the feedback in served logs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from localrl.data.demand import Predictor, RatedTurn, words
from localrl.data.transcripts import Transcript, read_transcripts
from localrl.errors import InputError
from localrl.files import created, require_new


def outcomes_in(sources: Iterable[str]) -> list[RatedTurn]:
    """The served turns that have feedback."""
    transcripts = (one for source in sources for one in read_transcripts(source) if isinstance(one, Transcript))
    return [
        RatedTurn(turn.features | words(one.messages[turn.start]["content"]), turn.tier, turn.score)
        for one in transcripts
        for turn in one.labels.turns
        if turn.score is not None and turn.start < len(one.messages)
    ]


def fit_router(source: str, out: Path) -> dict[str, Any]:
    require_new(out, source)
    if not (outcomes := outcomes_in([source])):
        raise InputError(f"{source} has no served turn with a score. Clients post them to /v1/feedback.")
    fitted = Predictor.fit(outcomes)
    with created(out) as partial:
        fitted.save(partial)
    report: dict[str, Any] = {"path": str(out), "turns": len(outcomes), "log_loss": None}
    if tested := outcomes[4::5]:
        rest = Predictor.fit([outcome for number, outcome in enumerate(outcomes) if number % 5 != 4])
        report["log_loss"] = {"shipped": Predictor.load(None).log_loss(tested), "fitted": rest.log_loss(tested)}
    return report
