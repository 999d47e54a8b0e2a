"""One chat completion request of the user's agent, and its answer, in OpenAI's form."""

import json
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from localrl.chat.wire import from_wire, to_wire
from localrl.records import Message, Tool
from localrl.rows.row import require_sound

MODEL = "localrl"
"""The name that the agent is told. Any other is answered too."""
_USUAL = {"tool_choice": "auto", "response_format": {"type": "text"}, "logprobs": False}
"""Fields that would constrain or expose sampling, with the values that ask for nothing."""


class Response(NamedTuple):
    """An HTTP response."""

    status: int
    body: str
    content_type: str = "application/json"


def error_response(status: int, code: str, message: str) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return Response(status, json.dumps({"error": error}))


class Exchange:
    """A request that waits for its reply. Its sampling settings are not read, as training sets those."""

    def __init__(self, body: Any, is_abandoned: Callable[[], bool]) -> None:
        """Raises ValueError, with the cause, for a request that cannot be answered."""
        if not isinstance(body, dict):
            raise ValueError("the body is not a JSON object")
        require_sound(body)
        if body.get("n") not in (None, 1) or body.get("functions"):
            raise ValueError("'functions', and an 'n' above 1, are not supported")
        self.messages, self.tools = _messages(body.get("messages")), _tools(body.get("tools") or [])
        stop = body.get("stop") or []
        self.stops = [one for one in (stop if isinstance(stop, list) else [stop]) if one and isinstance(one, str)]
        self.ignored = [name for name, usual in _USUAL.items() if body.get(name) not in (None, usual)]
        self.is_abandoned = is_abandoned
        self.response: Future[Response] = Future()
        options = body.get("stream_options")
        self._streams, self._model = bool(body.get("stream")), str(body.get("model") or MODEL)
        self._streams_usage = isinstance(options, dict) and bool(options.get("include_usage"))

    def answer(self, reply: Message, cut_off: bool, turn: int, read: int, written: int) -> Response:
        """A stream is sent whole, once the reply is complete."""
        (message,) = to_wire([reply], ("reasoning_content", "reasoning"))
        calls = message.get("tool_calls", [])
        for number, call in enumerate(calls):
            call["id"] = f"call_{turn}_{number}"
        message["content"] = message["content"] or (None if calls else "")
        finish = "length" if cut_off else "tool_calls" if calls else "stop"
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._model}
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        if not self._streams:
            choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": None}
            return Response(200, json.dumps(head | {"object": "chat.completion", "choices": [choice], "usage": usage}))
        deltas = [{key: value for key, value in message.items() if key != "tool_calls"}]
        deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(calls)]
        chunks: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": d, "finish_reason": None}]} for d in deltas]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
        chunks += [{"choices": [], "usage": usage}] if self._streams_usage else []
        events = [*(json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), "[DONE]"]
        return Response(200, "".join(f"data: {event}\n\n" for event in events), "text/event-stream")


def _messages(raw: Any) -> list[Message]:
    """Templates pair results with calls by order alone, so each result goes in the place of the call that it names."""
    if not isinstance(raw, list) or not raw:
        raise ValueError("'messages' is not a list of messages")
    placed: list[tuple[int, int, Message]] = []
    start, ids = 0, list[Any]()
    for index, one in enumerate(raw):
        try:
            message = from_wire(one | {"content": one.get("content") or ""} if isinstance(one, dict) else one)
        except ValueError as error:
            raise ValueError(f"message {index}: {error}") from None
        if message["role"] != "tool":
            start, ids = index, [call.get("id") for call in one.get("tool_calls") or ()]
            placed.append((start, -1, message))
        elif index - start > len(ids) or not index:
            raise ValueError(f"message {index}: no call awaits this result")
        else:
            id = one.get("tool_call_id")
            placed.append((start, ids.index(id) if id in ids else len(ids), message))
    return [message for *_, message in sorted(placed, key=lambda entry: entry[:2])]


def _tools(raw: Any) -> list[Tool]:
    functions = [tool.get("function") if isinstance(tool, dict) else None for tool in raw] if type(raw) is list else [0]
    tools = []
    for function in functions:
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("'tools' is not a list of functions with names")
        if not isinstance(function.get("parameters", {}), dict):
            raise ValueError(f"the parameters of '{function['name']}' are not a JSON schema")
        tools.append({"type": "function", "function": function})
    return tools
