"""An OpenAI-compatible endpoint behind the server. Unlike a teacher's, its calls stream, and are not tried again."""

import json
import re
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import openai

from localrl.chat.tool_calls import assistant_message
from localrl.chat.wire import from_wire, to_wire
from localrl.recipe.endpoints import EndpointSettings
from localrl.records import Message
from localrl.rollout.agents.client import client_of
from localrl.rollout.agents.endpoint import REASONING, TOO_LONG, thinking_switches
from localrl.rollout.agents.truncation import Body, was_truncated
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest
from localrl.serve.failures import RequestError, hung_up
from localrl.serve.requests import ENDED, GenerationOptions, ServedRequest

_ROUTE = "/chat/completions"
_CONNECT_SECONDS = 10.0
_LONGEST_ERROR = 500
_LIMITS = ("max_tokens", "max_completion_tokens")
"""Ollama reads only the first, and ignores the second. OpenAI's reasoning models refuse the first."""
_UNKNOWN_FIELD = re.compile(r"(?i)unsupported|unknown|unrecognized|extra|not (?:supported|permitted|allowed)")


class UpstreamClient:
    def __init__(self, settings: EndpointSettings, thinking: bool | None) -> None:
        """`thinking` is how the model was trained, or None to leave it to the endpoint."""
        self._settings = settings
        self._thinking = thinking
        self._refused: set[str] = set()
        self._client = client_of(settings, "--api-key-env")
        timeout = openai.Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_SECONDS))
        self._options: openai.RequestOptions = {"max_retries": 0, "timeout": timeout}

    def close(self) -> None:
        self._client.close()

    def reply(self, asks: Sequence[CompletionRequest]) -> list[Completion | CompletionError]:
        if len(asks) == 1:
            return [self._reply(asks[0])]
        with ThreadPoolExecutor(len(asks)) as threads:
            return list(threads.map(self._reply, asks))

    def _reply(self, ask: CompletionRequest) -> Completion | CompletionError:
        wishes = ask.wishes if isinstance(ask, ServedRequest) else GenerationOptions(ask.max_tokens)
        thinking = False if ask.max_tokens else self._thinking
        switches = {} if thinking is None else thinking_switches(thinking)
        optional = switches | {"seed": ask.seed % 2**31} | {"stream_options": {"include_usage": True}}
        # With none, Ollama would take 1, whatever the model's own file says.
        optional["temperature"] = self._settings.temperature if ask.temperature is None else ask.temperature
        return self._exchange(self._request(ask, wishes), optional, wishes)

    def _request(self, ask: CompletionRequest, wishes: GenerationOptions) -> dict[str, Any]:
        fields = {
            "temperature": ask.temperature if "temperature" in wishes.passed_on else None,
            "stop": list(wishes.stops) or None,
            "tools": list(ask.tools) or None,
            "stream": bool(wishes.watch),
        }
        left_out = (*_LIMITS, *(() if ask.tools else ("tool_choice", "parallel_tool_calls")))
        passed_on = {name: value for name, value in wishes.passed_on.items() if name not in left_out}
        messages = to_wire(ask.messages, REASONING if self._thinking is not False else ())
        own = {name: value for name, value in fields.items() if value is not None}
        return passed_on | own | {"model": self._settings.model, "messages": messages}

    def _limits(self, wishes: GenerationOptions) -> dict[str, int]:
        """The limit on the reply, under the client's name for it and under the first that the endpoint takes."""
        taken = [name for name in _LIMITS if name not in self._refused]
        names = [name for name in taken if name == taken[0] or name in wishes.passed_on]
        return dict.fromkeys(names, wishes.max_tokens) if wishes.max_tokens else {}

    def _exchange(
        self, request: dict[str, Any], optional: dict[str, Any], wishes: GenerationOptions
    ) -> Completion | CompletionError:
        """Some servers refuse fields that they do not know. Those that are ours are then left out."""
        left_out = self._refused | request.keys() | (set() if request["stream"] else {"stream_options"})
        extras = {name: value for name, value in optional.items() if name not in left_out}
        limits = self._limits(wishes)
        sent = request | extras | limits
        try:
            with closing(self._chunks(sent)) as chunks:
                draft = self._read(chunks, wishes)
            return CompletionError("out_of_context") if was_truncated(sent, draft.about, self._post) else draft.reply()
        except openai.APIStatusError as error:
            status, problem = error.status_code, self._problem(error.body)
        except openai.APITimeoutError:
            raise RequestError(
                504, "upstream_timeout", f"{self._name} did not answer in time (serve.timeout)."
            ) from None
        except openai.APIConnectionError as error:
            raise self._broken(f"cannot be reached, or broke off: {self._problem(error.__cause__)}") from None
        except openai.APIError as error:
            raise self._broken(f"failed: {self._problem(error.body)}") from None
        except (ValueError, TypeError, LookupError, AttributeError):
            raise self._broken("did not answer with a chat completion") from None
        refused = {name for name in extras if name in problem}
        if _UNKNOWN_FIELD.search(problem) and self._refused.isdisjoint(_LIMITS):  # A limit is never dropped.
            refused.update([name for name in limits if name in problem][:1])
        if status in (400, 422) and refused:
            self._refused |= refused
            return self._exchange(request, optional, wishes)
        if status in (400, 413, 422) and TOO_LONG.search(problem):
            return CompletionError("out_of_context")
        # A key or a name that the endpoint refuses is the server's fault, and not its client's.
        status = status if status in (400, 413, 422, 429) else 502
        raise RequestError(status, "upstream_error", f"{self._name} answered: {problem}")

    def _post(self, body: Body) -> Any:
        answer = self._client.post(_ROUTE, body=body, cast_to=object, options=self._options)
        return json.loads(answer) if isinstance(answer, str) else answer  # It came under another content type.

    def _chunks(self, body: dict[str, Any]) -> Generator[Any, None, None]:
        """A whole completion is read as a stream of one chunk."""
        if not body["stream"]:
            yield _as_chunk(self._post(body))
            return
        kind, options = openai.Stream[object], self._options
        with self._client.post(_ROUTE, body=body, cast_to=object, options=options, stream=True, stream_cls=kind) as got:
            is_whole = "text/event-stream" not in got.response.headers.get("content-type", "")
            yield from [_as_chunk(json.loads(got.response.read()))] if is_whole else got

    def _read(self, chunks: Iterator[Any], wishes: GenerationOptions) -> "_Draft":
        draft = _Draft()
        for chunk in chunks:
            if chunk.get("error"):
                raise self._broken(f"failed: {self._problem(chunk['error'])}")
            draft.add(chunk)
            if not wishes.wanted():
                raise hung_up()
            if wishes.watch:
                wishes.watch(draft.text())
        if draft.finish is None:
            raise self._broken("broke off its reply")
        return draft

    @property
    def _name(self) -> str:
        return f"The endpoint {self._settings.base_url}"

    def _broken(self, what: str) -> RequestError:
        return RequestError(502, "upstream_error", f"{self._name} {what.rstrip('.')}.")

    def _problem(self, error: Any) -> str:
        text = str(error.get("message", error) if isinstance(error, dict) else error)
        return text.replace(self._client.api_key, "***")[:_LONGEST_ERROR]


def _as_chunk(whole: Any) -> Any:
    for choice in () if whole.get("error") else whole["choices"][:1]:
        calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls") or ())]
        choice["delta"] = choice["message"] | {"tool_calls": calls}
        choice["finish_reason"] = choice.get("finish_reason") or "stop"
    return whole


class _Draft:
    def __init__(self) -> None:
        self.finish: str | None = None
        self._content = self._reasoning = self._refusal = ""
        self._calls: dict[tuple[Any, Any], dict[str, str]] = {}
        self._ids: dict[Any, Any] = {}
        """The latest at each index. Some servers give all calls one index."""
        self.about: Body = {"usage": {}}
        """What the chunks say of the whole reply."""

    def add(self, chunk: dict[str, Any]) -> None:
        self.about |= {name: chunk[name] for name in ("usage", "system_fingerprint") if chunk.get(name)}
        for choice in (chunk.get("choices") or ())[:1]:
            delta, self.finish = choice.get("delta") or {}, choice.get("finish_reason") or self.finish
            self._content += delta.get("content") or ""
            self._refusal += delta.get("refusal") or ""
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

    def reply(self) -> Completion:
        message, calls = self.text(), list(self._calls.values())
        is_stopped = self.finish in ("length", "content_filter") or bool(self._refusal)
        try:
            message = from_wire(message | {"tool_calls": calls})
        except ValueError:  # In the form in which a local model's malformed call is known.
            calls = [] if is_stopped else calls
            message["content"] += "".join(f"\n<tool_call>{call['name']} {call['arguments']}" for call in calls)
        read, written = (int(self.about["usage"].get(name) or 0) for name in ("prompt_tokens", "completion_tokens"))
        message |= {"refusal": self._refusal} if self._refusal else {}
        if self._refusal or self.finish not in ("stop", "length", "tool_calls", "function_call"):
            message[ENDED] = self.finish
        return Completion(message, is_stopped, billed=read + written, written=written)
