"""Conversations with tool calls, as templates need them that are stricter than OpenAI's form."""

from collections import deque
from collections.abc import Sequence
from itertools import count

from localrl.chat.tool_calls import assistant_message, calls_in
from localrl.records import Message


def with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Results answer calls in order. An id has nine letters and digits, as Mistral's templates insist."""
    numbers, unanswered, result = count(1), deque[str](), []
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": f"call{next(numbers):05d}"} for call in message["tool_calls"]]
            message, unanswered = message | {"tool_calls": calls}, deque(call["id"] for call in calls)
        elif message["role"] == "tool" and unanswered:
            message = message | {"tool_call_id": unanswered.popleft()}
        result.append(message)
    return result


def one_call_each(messages: Sequence[Message]) -> list[Message]:
    """A reply with several calls becomes a reply for each, followed by its result. It stays if a result is missing."""
    result, waiting = [], deque[Message]()
    for index, message in enumerate(messages):
        calls = calls_in(message)
        roles = [one["role"] for one in messages[index + 1 : index + 1 + len(calls)]]
        if calls[1:] and roles == ["tool"] * len(calls):
            waiting.extend(assistant_message("", [call]) for call in calls[1:])
            result.append(message | {"tool_calls": message["tool_calls"][:1]})
        else:
            result += [message, waiting.popleft()] if waiting else [message]
    return result
