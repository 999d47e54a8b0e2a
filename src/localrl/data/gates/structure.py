"""The first gate: the order is causal, calls and results pair up, and the turn ends."""

import json
from collections.abc import Collection, Sequence

from localrl.data.gates.verdicts import Structure
from localrl.data.transcripts import is_learned
from localrl.records import Message


def examine(messages: Sequence[Message], cut_off: Collection[int] = (), is_over: bool = False) -> Structure:
    """What comes before a defect is sound, up to its last reply. Feedback shows that a last call `is_over`."""
    index, defect, reason = _first_defect(messages, cut_off) or _unfinished(messages, is_over) or (0, "", "")
    if not defect:
        return Structure("whole", len(messages))
    sound = max((number + 1 for number, message in enumerate(messages[:index]) if is_learned(message)), default=0)
    return Structure("partly usable" if sound else "quarantined", sound, defect, reason)


def _first_defect(messages: Sequence[Message], cut_off: Collection[int]) -> tuple[int, str, str] | None:
    awaited: list[str | None] = []
    used: set[str] = set()
    for index, message in enumerate(messages):
        place = f"message {index + 1}"
        if message["role"] == "tool":
            id = message.get("tool_call_id")
            if not awaited or (id and all(awaited) and id not in awaited):
                return index, "orphan result", f"{place} is a result that no call awaits"
            awaited.remove(id if id in awaited else awaited[0])
            if _answers_all(messages, index):
                awaited = []
            continue
        if awaited:
            return index, "unanswered call", f"{place} comes before a call has had its result"
        if index in cut_off:
            return index, "unfinished turn", f"{place} was cut off"
        awaited = [call.get("id") for call in message.get("tool_calls", ())]
        for id in filter(None, awaited):
            if id in used:
                return index, "repeated call id", f"{place} uses the call id {id!r:.60} again"
            used.add(id)
    return None


def _answers_all(messages: Sequence[Message], index: int) -> bool:
    """LLaMA-Factory's data has one message for the results of parallel calls, as a JSON list."""
    calls = messages[index - 1].get("tool_calls", ())
    if len(calls) < 2 or any(message["role"] == "tool" for message in messages[index + 1 : index + 2]):
        return False
    try:
        results = json.loads(messages[index]["content"])
    except (ValueError, RecursionError):
        return False
    return isinstance(results, list) and len(results) == len(calls)


def _unfinished(messages: Sequence[Message], is_over: bool) -> tuple[int, str, str] | None:
    last = messages[-1] if messages else {"role": "user"}
    if last["role"] != "assistant":
        return len(messages), "unfinished turn", f"no reply follows the last {last['role']} message"
    if "tool_calls" in last and not is_over:
        return len(messages), "unfinished turn", "its last call has no result"
    if "tool_calls" not in last and not last["content"].strip():
        return len(messages) - 1, "unfinished turn", "its last reply is empty"
    return None
