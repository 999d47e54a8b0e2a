"""Messages in OpenAI's wire form, to and from the form that chat templates take."""

import json
from collections.abc import Sequence
from typing import Any

from localrl.chat.tool_calls import assistant_message, calls_in, decode_arguments
from localrl.records import Action, Message

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def from_wire(message: Any) -> Message:
    """Raises ValueError, with the cause, for anything that would otherwise be dropped or misread."""
    if not isinstance(message, dict):
        raise ValueError("it is not an object")
    role = _ROLES.get(str(message.get("role")).strip().lower())
    if role is None:
        raise ValueError(f"its role is {message.get('role')!r}, not one of {', '.join(_ROLES)}")
    if message.get("function_call"):
        raise ValueError("it has the old 'function_call' field. Write 'tool_calls'")
    content = text_of(message.get("content"))
    if not any(message.get(key) is not None for key in ("content", "tool_calls", "reasoning_content", "reasoning")):
        raise ValueError("it has no 'content'")
    if role != "assistant":
        if message.get("tool_calls"):
            raise ValueError(f"a {role} message cannot hold tool calls")
        return {"role": role, "content": content}
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        raise ValueError("'tool_calls' is not a list")
    reasoning = text_of(message.get("reasoning_content") or message.get("reasoning"))
    return assistant_message(content, [_call(call) for call in calls], reasoning)


def to_wire(messages: Sequence[Message], reasoning: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Numbers the calls that have no id, and pairs each result that has none with the oldest call that awaits one.

    Reasoning is written under each of the names in `reasoning`.
    """
    wire: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for index, message in enumerate(messages):
        wire.append({"role": message["role"], "content": message["content"]})
        if thought := message.get("reasoning_content"):
            wire[-1] |= dict.fromkeys(reasoning, thought)
        if "weight" in message:
            wire[-1]["weight"] = message["weight"]
        unanswered = [] if message["role"] == "assistant" else unanswered
        for number, call in enumerate(calls_in(message)):
            unanswered.append(message["tool_calls"][number].get("id") or f"call_{index}_{number}")
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            wire[-1].setdefault("tool_calls", []).append(
                {"id": unanswered[-1], "type": "function", "function": function}
            )
        if message["role"] == "tool":
            wire[-1]["tool_call_id"] = id = (
                message["tool_call_id"] if message.get("tool_call_id") in unanswered else unanswered[0]
            )
            unanswered.remove(id)
    return wire


def text_of(content: Any) -> str:
    """A message's content, which may be a list of text blocks. Each starts a line."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(b, dict) and isinstance(b.get("text"), str) for b in content):
        return "\n".join(block["text"] for block in content if block["text"])
    raise ValueError("its content is neither text nor a list of text blocks")


def _call(call: Any) -> Action:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no function name")
    if "arguments" not in function and (odd := [key for key in ("parameters", "input", "args") if function.get(key)]):
        raise ValueError(f"its call to '{function['name']}' has '{odd[0]}' in place of 'arguments'")
    arguments = decode_arguments(function.get("arguments", {}))
    if arguments is None:
        raise ValueError(f"the arguments of its call to '{function['name']}' are not a JSON object")
    return Action(function["name"], arguments)
