"""Replies in OpenAI's form."""

import json
import time
from typing import Any

from localrl.chat.wire import to_wire
from localrl.serve.service import ServedReply


def completion(served: ServedReply) -> dict[str, Any]:
    message = _message(served)
    message["content"] = message["content"] or (None if message.keys() & {"tool_calls", "refusal"} else "")
    choice = {"index": 0, "message": message, "finish_reason": served.finish_reason, "logprobs": None}
    head = _head(served.id, "chat.completion", served.route.model.name)
    return head | {"choices": [choice], "usage": _usage(served), "localrl": _details(served)}


def chunk(id: str, model: str, delta: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return _head(id, "chat.completion.chunk", model) | {"choices": [choice]}


def last_chunks(served: ServedReply, with_usage: bool) -> list[dict[str, Any]]:
    """Calls go out whole, once it is known that they are the client's."""
    id, model = served.id, served.route.model.name
    calls = [call | {"index": index} for index, call in enumerate(_message(served).get("tool_calls", ()))]
    chunks = [chunk(id, model, {"tool_calls": [call]}) for call in calls]
    chunks += [chunk(id, model, {"refusal": served.message["refusal"]})] if "refusal" in served.message else []
    chunks.append(chunk(id, model, {}, served.finish_reason) | {"localrl": _details(served)})
    return chunks + [chunk(id, model, {}) | {"choices": [], "usage": _usage(served)}] * with_usage


def event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _head(id: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": id, "object": kind, "created": int(time.time()), "model": model}


def _message(served: ServedReply) -> dict[str, Any]:
    refusal = {"refusal": served.message["refusal"]} if "refusal" in served.message else {}
    return to_wire([served.message], ["reasoning_content"])[0] | refusal


def _usage(served: ServedReply) -> dict[str, int]:
    return served.usage | {"total_tokens": sum(served.usage.values())}


def _details(served: ServedReply) -> dict[str, Any]:
    return {
        "conversation": served.conversation,
        "tier": served.route.model.tier,
        "demand": round(served.route.demand, 2),
        "harness_calls": served.harness_calls,
        "hidden_steps": served.hidden_steps,
    }
