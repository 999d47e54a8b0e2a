"""An OpenAI-compatible endpoint behind the server. Unlike a teacher's, its calls stream, and are not tried again."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from localrl.chat.tool_calls import assistant_message
from localrl.chat.wire import from_wire, to_wire
from localrl.recipe.endpoints import EndpointSettings
from localrl.records import Message
from localrl.rollout.asks import Ask, NoReply, Reply
from localrl.rollout.endpoint_agent import REASONING, TOO_LONG, thinking_switches
from localrl.serve.failures import Refusal, hung_up
from localrl.serve.orders import Order, Wishes

_CONNECT_SECONDS = 10.0
_LONGEST_ERROR = 500


class Relay:
    def __init__(self, settings: EndpointSettings, key: str | None, thinking: bool | None) -> None:
        """`thinking` is how the model was trained, or None to leave it to the endpoint."""
        self._settings = settings
        self._key = key
        self._thinking = thinking
        self._refused: set[str] = set()
        self._client = httpx.Client(
            base_url=settings.base_url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_SECONDS)),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=2),
        )

    def close(self) -> None:
        self._client.close()

    def reply(self, asks: Sequence[Ask]) -> list[Reply | NoReply]:
        if len(asks) == 1:
            return [self._reply(asks[0])]
        with ThreadPoolExecutor(len(asks)) as threads:
            return list(threads.map(self._reply, asks))

    def _reply(self, ask: Ask) -> Reply | NoReply:
        wishes = ask.wishes if isinstance(ask, Order) else Wishes(ask.max_tokens)
        thinking = False if ask.max_tokens else self._thinking
        switches = {} if thinking is None else thinking_switches(thinking)
        optional = switches | {"seed": ask.seed % 2**31} | {"stream_options": {"include_usage": True}}
        return self._exchange(self._request(ask, wishes), optional, wishes)

    def _request(self, ask: Ask, wishes: Wishes) -> dict[str, Any]:
        fields = {
            "temperature": ask.temperature,
            "max_tokens": None if "max_completion_tokens" in wishes.passed_on else wishes.max_tokens,
            "stop": list(wishes.stops) or None,
            "tools": list(ask.tools) or None,
            "stream": bool(wishes.watch),
        }
        passed_on = {
            name: value
            for name, value in wishes.passed_on.items()
            if ask.tools or name not in ("tool_choice", "parallel_tool_calls")
        }
        messages = to_wire(ask.messages, REASONING if self._thinking is not False else ())
        own = {name: value for name, value in fields.items() if value is not None}
        return passed_on | own | {"model": self._settings.model, "messages": messages}

    def _exchange(self, request: dict[str, Any], optional: dict[str, Any], wishes: Wishes) -> Reply | NoReply:
        """Some servers refuse fields that they do not know. Those that are ours are then left out."""
        left_out = self._refused | request.keys() | (set() if request["stream"] else {"stream_options"})
        extras = {name: value for name, value in optional.items() if name not in left_out}
        try:
            with self._client.stream("POST", "chat/completions", json=request | extras) as response:
                if response.is_success:
                    return self._read(response, wishes)
                status, problem = response.status_code, self._problem(response.read().decode(errors="replace"))
        except httpx.TimeoutException:
            raise Refusal(504, "upstream_timeout", f"{self._name} did not answer in time (serve.timeout).") from None
        except httpx.HTTPError as error:
            raise self._broken(f"cannot be reached, or broke off: {error or type(error).__name__}") from None
        except (ValueError, TypeError, LookupError, AttributeError):
            raise self._broken("did not answer with a chat completion") from None
        if status in (400, 422) and (refused := {name for name in extras if name in problem}):
            self._refused |= refused
            return self._exchange(request, optional, wishes)
        if status in (400, 413, 422) and TOO_LONG.search(problem):
            return NoReply("out_of_context")
        # A key or a name that the endpoint refuses is the server's fault, and not its client's.
        status = status if status in (400, 413, 422, 429) else 502
        raise Refusal(status, "upstream_error", f"{self._name} answered: {problem}")

    def _read(self, response: httpx.Response, wishes: Wishes) -> Reply:
        draft = _Draft()
        for chunk in _chunks(response):
            if chunk.get("error"):
                raise self._broken(f"failed: {self._problem(json.dumps(chunk))}")
            draft.add(chunk)
            if not wishes.wanted():
                raise hung_up()
            if wishes.watch:
                wishes.watch(draft.text())
        if draft.finish is None:
            raise self._broken("broke off its reply")
        return draft.reply()

    @property
    def _name(self) -> str:
        return f"The endpoint {self._settings.base_url}"

    def _broken(self, what: str) -> Refusal:
        return Refusal(502, "upstream_error", f"{self._name} {what.rstrip('.')}.")

    def _problem(self, body: str) -> str:
        try:
            error = json.loads(body)["error"]
            body = str(error["message"] if isinstance(error, dict) else error)
        except (ValueError, TypeError, KeyError):
            pass
        return (body.replace(self._key, "***") if self._key else body)[:_LONGEST_ERROR]


def _chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    """A whole completion is read as a stream of one chunk."""
    if "text/event-stream" not in response.headers.get("content-type", ""):
        whole = json.loads(response.read())
        for choice in () if whole.get("error") else whole["choices"][:1]:
            calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls") or ())]
            choice["delta"] = choice["message"] | {"tool_calls": calls}
            choice["finish_reason"] = choice.get("finish_reason") or "stop"
        yield whole
        return
    rest = b""
    for data in response.iter_bytes():  # httpx's own lines also end at U+2028, which JSON may hold.
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (text := line[5:].strip()) not in (b"", b"[DONE]"):
                yield json.loads(text)


class _Draft:
    def __init__(self) -> None:
        self.finish: str | None = None
        self._content = self._reasoning = ""
        self._calls: dict[tuple[Any, Any], dict[str, str]] = {}
        self._ids: dict[Any, Any] = {}
        """The latest at each index. Some servers give all calls one index."""
        self._usage: dict[str, Any] = {}

    def add(self, chunk: dict[str, Any]) -> None:
        self._usage = chunk.get("usage") or self._usage
        for choice in (chunk.get("choices") or ())[:1]:
            delta, self.finish = choice.get("delta") or {}, choice.get("finish_reason") or self.finish
            self._content += delta.get("content") or ""
            self._reasoning += next(filter(None, map(delta.get, REASONING)), "")
            for piece in delta.get("tool_calls") or ():
                index = piece.get("index")
                self._ids[index] = piece.get("id") or self._ids.get(index)
                call = self._calls.setdefault((index, self._ids[index]), {"name": "", "arguments": ""})
                for name, part in (piece.get("function") or {}).items():
                    if name in call and part is not None:
                        call[name] += part if isinstance(part, str) else json.dumps(part)

    def text(self) -> Message:
        content, reasoning = self._content, self._reasoning
        if content.lstrip().startswith("<think>"):
            reasoning, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
        return assistant_message(
            content.lstrip() if reasoning or content != self._content else content, reasoning=reasoning.strip()
        )

    def reply(self) -> Reply:
        message, calls = self.text(), list(self._calls.values())
        try:
            message = from_wire(message | {"tool_calls": calls})
        except ValueError:  # In the form in which a local model's malformed call is known.
            calls = [] if self.finish == "length" else calls
            message["content"] += "".join(f"<tool_call>{call['name']} {call['arguments']}" for call in calls)
        read, written = (int(self._usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
        return Reply(message, self.finish == "length", billed=read + written, written=written)
