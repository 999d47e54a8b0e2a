"""The fields by which data says that a reply is bad, or is not to be learned."""

from contextlib import suppress
from math import isfinite
from typing import Any

from localrl.rows.fields import Fields, Notes, key_of, listed

COLUMN = "localrl"
"""Where localrl keeps what it knows of a conversation, its feedback included."""
PASS_SCORE = 0.5

_WEIGHTS = ("weight", "loss_weight", "train", "training")
_MASKS = (*_WEIGHTS, "loss", "loss_mask", "step_loss_mask", "loss_scale", "trainable", "learn")
_CONTEXT = ("is_demo", "is_copied_context", "masked", "skip", "ignore", "exclude", "is_bad", "rejected")
"""True for what is not to be learned."""
_OUTCOMES = ("label", "kto_tag", "desirable", "correct", "is_correct", "success", "resolved", "passed", "accepted")
_RATINGS = ("rating", "feedback", "score", "reward")
"""Their scale is unknown, so a 1 may be the best or the worst."""
_ENDINGS = ("finish_reason", "stop_reason", "status")
_ALL = (*_MASKS, *_CONTEXT, *_OUTCOMES, *_RATINGS, *_ENDINGS, "train_detail")

_YES = {"true", "yes", "good", "correct", "desirable", "accepted", "chosen", "pass", "passed", "success", "thumbsup"}
_NO = {"false", "no", "bad", "incorrect", "wrong", "undesirable", "rejected", "fail", "failed", "failure", "thumbsdown"}
_YES |= {"wahr", "vrai", "verdadero"}  # As spreadsheets save a truth value in other languages.
_NO |= {"falsch", "faux", "falso"}
_WHOLE = {"stop", "endturn", "stopsequence", "tooluse", "toolcalls", "functioncall", "completed", "success"}
_BROKEN_OFF = {"length", "maxtokens", "incomplete", "contentfilter", "error", "aborted", "cancelled"}


def may_be_learned(fields: Fields, notes: Notes, is_reply: bool = True) -> bool:
    """For a message or a block. Only a whole reply can be masked, so a mask on a part holds for all of it."""
    if not fields.has(*_ALL):
        return True
    for name in fields.present(*_WEIGHTS):
        if fields.peek(name) != "" and _says(fields.peek(name)) is None:
            raise ValueError(f"its {name} must be 0 or 1")
    if not is_reply:
        fields.drop(*_MASKS, "is_demo", "is_copied_context", "train_detail")
        _endings(fields)
        return True
    spans = [span for span in listed(fields.take("train_detail")) if isinstance(span, dict)]
    against = ["train_detail"] * any(_says(span.get("train")) is False for span in spans)
    # A step's reward is often 0 until the last step.
    against += _objections(fields, lowest=0) + [name for name, good in _take(fields, _OUTCOMES) if not good]
    notes.update(f"replies whose '{name}' rules them out, kept as context only" for name in against if name != "weight")
    return not against


def score_of(fields: Fields, notes: Notes) -> float | None:
    """For a row, from 0 to 1. Where its fields disagree, the lowest holds."""
    if not fields.has(*_ALL):
        return None
    scores = {name: float(good) for name, good in _take(fields, _OUTCOMES)}
    if (reward := _number(fields.peek("reward"))) is not None and reward <= 1:
        fields.drop("reward")
        scores["reward"] = max(reward, 0.0)
    scores |= dict.fromkeys(_objections(fields, lowest=PASS_SCORE), 0.0)
    notes.update(f"rows whose '{name}' is read as a failure" for name, score in scores.items() if score < PASS_SCORE)
    return min(scores.values(), default=None)


def _objections(fields: Fields, lowest: float) -> list[str]:
    against = [name for name, learn in _take(fields, _MASKS) if not learn]
    against += [name for name, is_context in _take(fields, _CONTEXT) if is_context]
    for name in fields.present(*_RATINGS):
        number = _number(value := fields.peek(name))
        if _says(value) is False if number is None else number < lowest:
            fields.drop(name)
            against.append(name)
    return against + _endings(fields)


def _endings(fields: Fields) -> list[str]:
    """Those that say that the reply was broken off."""
    against = []
    for name in fields.present(*_ENDINGS):
        word = key_of(str(fields.peek(name))[:40])
        if word in _WHOLE or word in _BROKEN_OFF or word in _NO:
            fields.drop(name)
            against += [name] * (word not in _WHOLE)
    return against


def _take(fields: Fields, names: tuple[str, ...]) -> list[tuple[str, bool]]:
    """Those that hold a yes or a no. Any other value stays, and is named."""
    found = [(name, said) for name in fields.present(*names) if (said := _says(fields.peek(name))) is not None]
    fields.drop(*(name for name, _ in found))
    return found


def _says(value: Any) -> bool | None:
    if (number := _number(value)) is not None:
        return True if number == 1 else False if number <= 0 else None
    word = key_of(str(value)[:40])
    return True if word in _YES else False if word in _NO else None


def _number(value: Any) -> float | None:
    with suppress(ValueError, OverflowError):
        if type(value) in (int, float, str) and isfinite(number := float(str(value).replace(",", "."))):
            return number
    return None
