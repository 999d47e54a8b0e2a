"""What rules can tell for the second and third gates. Only replies that would be learned are judged."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise, takewhile
from typing import Any

from localrl.chat.tool_calls import calls_in, parameters_of
from localrl.data.gates.verdicts import GateFinding, GoalSpan, Structure
from localrl.data.transcripts import Transcript, is_learned
from localrl.records import Action, clipped

_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int | float,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
}
_ERROR = re.compile(
    r"\A\W*(?:error\b|traceback \(most|nothing happens|\[exit [1-9])"
    r'|<returncode>[1-9]|"(?:error": *"[^"]|returncode": *[1-9])',
    re.IGNORECASE,
)
_LOOP = 4
_LONGEST_GOAL = 200


def by_rule(transcript: Transcript, structure: Structure, pass_score: float) -> dict[str, GateFinding]:
    """Whether instructions were followed, and claims have evidence, only a judge can say."""
    steps = list(_steps(transcript))
    return {
        "goal": _goal(transcript, pass_score),
        "instructions": GateFinding(),
        "tool_use": _tool_use(transcript),
        "evidence": GateFinding(),
        "recovery": _recovery(steps),
        "termination": _termination(steps, structure),
    }


def segments(transcript: Transcript, pass_score: float) -> list[GoalSpan]:
    """With no judge, each served user turn is one, and any other conversation is one as a whole."""
    messages, labels = transcript.messages, transcript.labels
    first = next(index for index, message in enumerate(messages) if message["role"] == "user")
    scores = {turn.start: turn.score for turn in labels.turns if turn.start < len(messages)} or {first: labels.score}
    scene = labels.kind or ("tool use" if transcript.tools else "conversation")
    spans = []
    for start, score in scores.items():
        outcome = "unknown" if score is None else "reached" if score >= pass_score else "failed"
        spans.append(GoalSpan(start, scene, clipped(messages[start]["content"], _LONGEST_GOAL), outcome))
    return spans


def scores_of(transcript: Transcript) -> list[float]:
    labels = transcript.labels
    return [score for score in (labels.score, *(turn.score for turn in labels.turns)) if score is not None]


def _goal(transcript: Transcript, pass_score: float) -> GateFinding:
    scores = scores_of(transcript)
    if not scores:
        return GateFinding()
    low = sum(score < pass_score for score in scores)
    result = "fail" if low == len(scores) else "warn" if low else "pass"
    return GateFinding(result, f"its feedback is {', '.join(f'{score:g}' for score in scores)}")


def _tool_use(transcript: Transcript) -> GateFinding:
    calls = [call for message in transcript.messages if is_learned(message) for call in calls_in(message)]
    if not calls or not transcript.tools:
        return GateFinding()
    doubt = ""
    for call in calls:
        if (schema := parameters_of(call.name, transcript.tools)) is None:
            return GateFinding("fail", f"it calls {call.name}, which is not on offer")
        schema = schema if isinstance(schema, dict) else {}
        required, known = schema.get("required"), schema.get("properties")
        if isinstance(required, list) and (missing := [name for name in required if str(name) not in call.arguments]):
            return GateFinding("fail", f"it calls {call.name} without its required {missing[0]}")
        doubt = doubt or (_doubt(call, known) if isinstance(known, dict) else "")
    return GateFinding("warn", doubt) if doubt else GateFinding("pass", f"{len(calls)} calls fit their schemas")


def _doubt(call: Action, properties: dict[str, Any]) -> str:
    for name, value in call.arguments.items():
        if name not in properties:
            return f"{call.name} takes no {name}"
        wanted = properties[name].get("type") if isinstance(properties[name], dict) else None
        if isinstance(wanted, str) and value is not None and not isinstance(value, _TYPES.get(wanted, object)):
            return f"the {name} of {call.name} is no {wanted}"
    return ""


def _steps(transcript: Transcript) -> Iterator[tuple[str, str]]:
    """Each learned reply's action, and what answered it."""
    messages = transcript.messages
    for index, message in enumerate(messages):
        if is_learned(message):
            answers = takewhile(lambda answer: answer["role"] != "assistant", messages[index + 1 :])
            yield repr(calls_in(message) or message["content"]), "\n".join(answer["content"] for answer in answers)


def _recovery(steps: list[tuple[str, str]]) -> GateFinding:
    """One more try may be reasonable."""
    failed = [(action, result) for action, result in steps[:-1] if _ERROR.search(result)]
    again = [first[0] for first, second in pairwise(steps) if first[0] == second[0] and first in failed]
    if not failed:
        return GateFinding()
    if not again:
        return GateFinding("pass", "after each error it tries something else")
    most = max(again, key=again.count)
    return GateFinding("fail" if again.count(most) > 1 else "warn", f"after an error it repeats {clipped(most, 120)}")


def _termination(steps: list[tuple[str, str]], structure: Structure) -> GateFinding:
    for (action, _), run in groupby(steps):
        if (times := len(list(run))) >= _LOOP:
            return GateFinding("fail", f"it does {clipped(action, 120)} {times} times in a row, with the same result")
    return GateFinding("warn", structure.reason) if structure.defect else GateFinding("pass", "it ends with a reply")
