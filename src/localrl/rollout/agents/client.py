"""The client for OpenAI-compatible endpoints. Teachers, judges, evaluation and `localrl serve` all use it."""

import json
import re
import secrets
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from itertools import takewhile
from typing import Any

import openai
from pydantic import ValidationError

from localrl.chat.wire import text_of
from localrl.errors import InputError
from localrl.recipe.endpoints import EndpointSettings, key_in
from localrl.recipe.section import first_problem

Body = dict[str, Any]
REASONING = ("reasoning_content", "reasoning")
"""Servers differ on the name of this field."""
LIMITS = ("max_tokens", "max_completion_tokens")
"""Ollama reads only the first, and ignores the second. OpenAI's reasoning models refuse the first."""
_ROUTE = "/chat/completions"
_CONNECT_SECONDS = 10.0
_LONGEST_ERROR = 500
_TOO_LONG = re.compile(r"context[ _](size|length|window)")
_UNSUPPORTED = re.compile(r"(?i)unsupported|unknown|unrecognized|extra|not (?:support|permitted|allowed)")


class EndpointError(Exception):
    """An endpoint gave no reply. The message follows its address in a sentence, and holds no key."""

    def __init__(self, message: str, status: int | None = None, timed_out: bool = False) -> None:
        super().__init__(message)
        self.status, self.timed_out = status, timed_out


class ContextOverflow(Exception):
    """The conversation is over the endpoint's context length."""


class ChatReply:
    """A reply, put together from the chunks that have come so far."""

    def __init__(self) -> None:
        self.content = self.reasoning = self.refusal = ""
        self.finish: str | None = None
        self.usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
        self.from_ollama = False
        self._calls: dict[tuple[Any, Any], dict[str, str]] = {}
        self._ids: dict[Any, Any] = {}
        """The latest call id at each index. Some servers give all calls one index."""

    @property
    def calls(self) -> list[dict[str, str]]:
        """The `name` and the unparsed `arguments` of each tool call."""
        return list(self._calls.values())

    @property
    def cut_off(self) -> bool:
        return self.finish in ("length", "content_filter")

    def add(self, chunk: Body) -> None:
        self.from_ollama |= chunk.get("system_fingerprint") == "fp_ollama"
        if usage := chunk.get("usage"):
            self.usage = {name: int(usage.get(name) or 0) for name in self.usage}
        for choice in (chunk.get("choices") or ())[:1]:
            delta, self.finish = choice.get("delta") or {}, choice.get("finish_reason") or self.finish
            self.content += text_of(delta.get("content"))
            self.refusal += delta.get("refusal") or ""
            self.reasoning += text_of(next(filter(None, map(delta.get, REASONING)), ""))
            for piece in delta.get("tool_calls") or ():
                index = piece.get("index")
                self._ids[index] = piece.get("id") or self._ids.get(index)
                call = self._calls.setdefault((index, self._ids[index]), {"name": "", "arguments": ""})
                for name, part in (piece.get("function") or piece).items():
                    if name in call and part is not None:
                        call[name] += part if isinstance(part, str) else json.dumps(part)


class ChatClient:
    """Asks one endpoint for chat completions, whole or streamed. Any thread may use it."""

    def __init__(self, settings: EndpointSettings, key_setting: str, retries: bool = True) -> None:
        """`key_setting` is where the user names the key's variable. Without `retries`, a failure is raised at once."""
        self.refused: set[str] = set()
        """The fields that the endpoint has refused, which are not sent again."""
        self._openai = _open(settings, key_setting)
        timeout = openai.Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_SECONDS))
        self._options: openai.RequestOptions = {} if retries else {"max_retries": 0, "timeout": timeout}

    def close(self) -> None:
        self._openai.close()

    def complete(
        self,
        request: Body,
        optional: Body,
        limits: Mapping[str, int],
        wanted: Body | None = None,
        watch: Callable[[ChatReply], None] = lambda reply: None,
    ) -> ChatReply:
        """Sends `request`, with whichever of the other fields the endpoint takes. `watch` is called after each chunk.

        An `optional` field is dropped once an error names it. One that is `wanted` is dropped only if the error also
        calls it unsupported, since its value may be at fault. `limits` has the limit on the reply under each name in
        `LIMITS`: the first that is supported is sent, and the limit is never dropped altogether.
        """
        refused, wanted = set(self.refused), wanted or {}
        extras = {name: value for name, value in (optional | wanted).items() if name not in refused | request.keys()}
        limit = [(name, value) for name, value in limits.items() if name not in refused][:1]
        sent = {name: value for name, value in request.items() if name not in refused & set(LIMITS)}
        sent |= extras | dict(limit)
        try:
            return self._receive(sent, watch)
        except openai.APIStatusError as error:
            status, problem = error.status_code, self._problem(error.body)
        unsupported = bool(_UNSUPPORTED.search(problem))
        named = {name for name in extras if name in problem and (unsupported or name in optional)}
        if unsupported and refused.isdisjoint(LIMITS):
            named.update([name for name in LIMITS if name in sent and name in problem][:1])
        if named and (unsupported or status in (400, 422)) and not set(LIMITS) <= self.refused | named:
            self.refused |= named
            return self.complete(request, optional, limits, wanted, watch)
        if status in (400, 413, 422) and _TOO_LONG.search(problem):
            raise ContextOverflow
        raise EndpointError(f"answered {status}: {problem[:_LONGEST_ERROR]}", status)

    def _receive(self, body: Body, watch: Callable[[ChatReply], None]) -> ChatReply:
        reply = ChatReply()
        try:
            with closing(self._chunks(body)) as chunks:
                for chunk in chunks:
                    if chunk.get("error"):
                        raise self._failure("failed", chunk["error"])
                    reply.add(chunk)
                    watch(reply)
            if reply.finish is None:
                raise EndpointError("broke off its reply.")
            if reply.from_ollama and self._was_truncated(body, reply.usage["completion_tokens"]):
                raise ContextOverflow
        except openai.APIStatusError:
            raise
        except openai.APITimeoutError:
            raise EndpointError("timed out.", timed_out=True) from None
        except openai.APIConnectionError as error:
            raise self._failure("cannot be reached, or broke off", error.__cause__) from None
        except openai.APIError as error:
            raise self._failure("failed", error.body) from None
        except (ValueError, TypeError, LookupError, AttributeError):
            raise EndpointError("did not answer with a chat completion.") from None
        return reply

    def _chunks(self, body: Body) -> Generator[Any, None, None]:
        """A whole completion is read as a stream of one chunk, also where a stream was asked for."""
        if not body.get("stream"):
            yield _as_chunk(self._post(body))
            return
        kind, options = openai.Stream[object], self._options
        with self._openai.post(_ROUTE, body=body, cast_to=object, options=options, stream=True, stream_cls=kind) as got:
            is_whole = "text/event-stream" not in got.response.headers.get("content-type", "")
            yield from [_as_chunk(json.loads(got.response.read()))] if is_whole else got

    def _post(self, body: Body) -> Any:
        answer = self._openai.post(_ROUTE, body=body, cast_to=object, options=self._options)
        return json.loads(answer) if isinstance(answer, str) else answer  # It came under another content type.

    def _was_truncated(self, request: Body, written: int) -> bool:
        """Whether Ollama shortened the prompt, which it does in silence where other servers give an error.

        Its /v1 has no switch for this, and counts only the tokens that it kept. But it drops the oldest messages first,
        and can render a prompt without running the model. So a marked exchange as long as the reply is put before the
        conversation. If the mark is still in the rendered prompt, everything fitted.
        """
        mark = f"mark{secrets.randbelow(10**6)}"
        marked = [{"role": "user", "content": mark + " a" * written}, {"role": "assistant", "content": "."}]
        system = list(takewhile(lambda message: message["role"] == "system", request["messages"]))
        messages = [*system, *marked, *request["messages"][len(system) :]]
        shaping = {name: request[name] for name in ("model", "tools", "reasoning_effort") if name in request}
        rendered = self._post(shaping | {"messages": messages, "max_tokens": 1, "_debug_render_only": True})
        # A model that Ollama only forwards to renders nothing here.
        return mark not in (rendered.get("_debug_info") or {}).get("rendered_template", mark)

    def _failure(self, what: str, cause: Any) -> EndpointError:
        return EndpointError(f"{what}: {self._problem(cause)[:_LONGEST_ERROR].rstrip('.')}.")

    def _problem(self, error: Any) -> str:
        text = str(error.get("message", error) if isinstance(error, dict) else error)
        return text.replace(self._openai.api_key, "***")


def _as_chunk(whole: Any) -> Any:
    for choice in () if whole.get("error") else whole["choices"][:1]:
        calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls") or ())]
        choice["delta"] = choice["message"] | {"tool_calls": calls}
        choice["finish_reason"] = choice.get("finish_reason") or "stop"
    return whole


def thinking_switches(thinking: bool) -> Body:
    return {"chat_template_kwargs": {"enable_thinking": thinking}} | ({} if thinking else {"reasoning_effort": "none"})


class _OpenAI(openai.OpenAI):
    """OpenAI's client, less the headers that it takes from `OPENAI_*` variables and would send to any address."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        kind = "application/json"
        return {"Accept": kind, "Content-Type": kind, "User-Agent": self.user_agent, **self.auth_headers}


def _open(settings: EndpointSettings, key_setting: str) -> openai.OpenAI:
    """It sends the key that the settings name, and nothing else from the environment."""
    key = key_in(settings.api_key_env, key_setting) if settings.api_key_env else "no-key"
    transport = openai.DefaultHttpxClient(trust_env=settings.may_use_proxy)
    return _OpenAI(base_url=settings.base_url, api_key=key, timeout=settings.timeout, http_client=transport)


def named_endpoint(address: str, model: str | None, api_key_env: str | None, **others: Any) -> EndpointSettings:
    """The settings for an address from the command line. With no `model`, the endpoint must have just one."""
    try:
        settings = EndpointSettings(base_url=address, model=model or "unnamed", api_key_env=api_key_env, **others)
    except ValidationError as error:
        raise InputError(f"The endpoint {first_problem(error)[1]}.") from None
    return settings if model else settings.model_copy(update={"model": _only_model(settings)})


def _only_model(settings: EndpointSettings) -> str:
    try:
        names = [model.id for model in _open(settings, "--api-key-env").models.list().data or ()]
    except (openai.APIError, AttributeError) as error:
        raise InputError(
            f"{settings.base_url} did not list its models ({type(error).__name__}). "
            "Check that it runs and ends in /v1, or name one with --model."
        ) from None
    if len(names) != 1:
        listed = ", ".join(names[:20])
        raise InputError(f"{settings.base_url} has {len(names)} models. Name one after a #, or with --model: {listed}")
    return names[0]
