"""An OpenAI-compatible endpoint as the agent."""

import math
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from localrl import console
from localrl.chat.tool_calls import assistant_message
from localrl.chat.wire import from_wire, to_wire
from localrl.errors import InputError
from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.schema import Recipe
from localrl.records import Episode, Message, Task
from localrl.rollout.agents.client import client_of
from localrl.rollout.agents.truncation import Body, was_truncated
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest

REASONING = ("reasoning_content", "reasoning")
"""Servers differ on the name."""
TOO_LONG = re.compile(r"context[ _](size|length|window)")
_UNSUPPORTED = re.compile(r"unsupported|not support", re.IGNORECASE)
_LONGEST_ERROR = 500
_HIDDEN_REASONING = 8192
"""Tokens for the reasoning that `max_completion_tokens` counts, which would otherwise leave none for the reply."""


class EndpointAgent:
    """A model at an endpoint, which plays, teaches or judges."""

    def __init__(
        self, settings: EndpointSettings, recipe: Recipe | None = None, key_setting: str = "--api-key-env"
    ) -> None:
        """With `recipe`, the model is being scored, so it is held to a local model's limits and thinking."""
        self._key_setting = key_setting
        self._settings = settings
        self._recipe = recipe
        self._refused: set[str] = set()
        self._warned: set[str] = set()
        self._warning = threading.Lock()
        self._max_length = recipe.model.max_length if recipe else math.inf
        self._client = client_of(settings, self._key_setting)

    def require_answer(self, setting: str) -> None:
        """Asks once, so that a wrong address or key is found before any long work."""
        probe = Episode(Task("probe", "probe"), 1, opening="Say OK.")
        if isinstance(reply := self._reply(CompletionRequest(probe.prompt, (), 0, probe)), CompletionError):
            raise InputError(f"{setting}: {reply.error}")

    def reply(self, asks: Sequence[CompletionRequest]) -> list[Completion | CompletionError]:
        with ThreadPoolExecutor(len(asks)) as threads:
            return list(threads.map(self._reply, asks))

    def _reply(self, ask: CompletionRequest) -> Completion | CompletionError:
        """An endpoint that only helps keeps its own limits, unless it is to answer with one token."""
        settings, held = self._settings, bool(self._recipe) or ask.max_tokens == 1
        thinking = bool(self._recipe and self._recipe.agent.thinking and not ask.max_tokens)
        limit = ask.max_tokens if held and ask.max_tokens else settings.max_tokens
        request: Body = {
            "model": settings.model,
            "messages": to_wire(ask.messages, REASONING if thinking else ()),
            "temperature": ask.temperature if held and ask.temperature is not None else settings.temperature,
            "max_tokens": limit,
            **({"tools": list(ask.tools)} if ask.tools else {}),
        }
        optional = thinking_switches(thinking) if held else {}
        if self._recipe:
            optional["seed"] = ask.seed % 2**31
        elif ask.tools:  # A turn is one action. A model that is being scored gets no such help.
            optional["parallel_tool_calls"] = False
        try:
            sent, answer = self._complete(request, optional)
            truncated = was_truncated(sent, answer, self._post)
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise InputError(f"{settings.base_url} refused the key. Check {self._key_setting}.") from None
        except openai.NotFoundError:
            raise InputError(f"{settings.base_url} has no model '{settings.model}', or needs a final /v1.") from None
        except openai.APIError as error:
            if isinstance(error, openai.BadRequestError) and TOO_LONG.search(_said(error)):
                return self._too_long()
            problem = _said(error).replace(self._client.api_key, "***")[:_LONGEST_ERROR]
            return CompletionError("failed", f"{settings.base_url}: {problem}")
        if truncated:
            return self._too_long()
        try:
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            read, billed = (int(usage.get(name) or 0) for name in ("prompt_tokens", "total_tokens"))
            cut_off = choice.get("finish_reason") in ("length", "content_filter")
            reply = Completion(_message_of(choice["message"]), cut_off, billed=billed)
        except (LookupError, TypeError, ValueError, AttributeError):
            return CompletionError("failed", f"{settings.base_url} did not answer with a chat completion.")
        return CompletionError("out_of_context") if read + limit > self._max_length else reply

    def _complete(self, request: Body, optional: Body) -> tuple[Body, Body]:
        """What was sent, and the answer. A field that the server refuses by name is not sent again.

        `max_tokens` and `temperature` are tried first, as Ollama reads no other limit and would sample at 1.
        OpenAI's reasoning models refuse both.
        """
        sent = {name: value for name, value in (request | optional).items() if name not in self._refused}
        if "max_tokens" not in sent:
            sent["max_completion_tokens"] = request["max_tokens"] + _HIDDEN_REASONING
        try:
            return sent, self._post(sent)
        except openai.APIStatusError as error:
            said = _said(error)
            names = [*optional, *(("max_tokens", "temperature") if _UNSUPPORTED.search(said) else ())]
            if not (refused := {name for name in names if name in sent and name in said}):
                raise
        self._refused |= refused
        if "temperature" in refused:
            self._warn_once(f"{self._settings.model} refuses a temperature, so it samples at its own.")
        if "max_tokens" in refused and self._recipe:
            self._warn_once(f"{self._settings.model} refuses max_tokens, so it is not held to agent.max_reply_tokens.")
        return self._complete(request, optional)

    def _post(self, body: Body) -> Body:
        try:
            answer = self._client.post("/chat/completions", body=body, cast_to=object)
        except ValueError:  # It is not JSON.
            return {}
        return answer if isinstance(answer, dict) else {}

    def _too_long(self) -> CompletionError:
        problem = f"A conversation is over the context length of {self._settings.model} at {self._settings.base_url}."
        self._warn_once(f"{problem} Raise it there: in Ollama, with OLLAMA_CONTEXT_LENGTH or the model's num_ctx.")
        return CompletionError("out_of_context", problem)

    def _warn_once(self, text: str) -> None:
        with self._warning:
            if text not in self._warned:
                self._warned.add(text)
                console.warn(text)


def _said(error: openai.APIError) -> str:
    """The client's own message has the server's words only where they came in OpenAI's form."""
    if isinstance(error, openai.APIStatusError) and " - " not in error.message:
        return f"{error.message} - {error.response.text}"
    return error.message


def _message_of(wire: Body) -> Message:
    """With all its calls. A malformed one is the model's mistake, and is left in the text as a local model's is."""
    try:
        message = from_wire(wire | {"role": "assistant"})
    except ValueError:
        calls = (call.get("function") or {} for call in wire.get("tool_calls") or ())
        attempts = "".join(f"<tool_call>{call.get('name')} {call.get('arguments')}" for call in calls)
        message = assistant_message((wire.get("content") or wire.get("refusal") or "") + attempts)
    thought, closed, rest = message["content"].partition("</think>")
    if closed:
        message.update(content=rest.lstrip(), reasoning_content=thought.strip().removeprefix("<think>").strip())
    return message


def thinking_switches(thinking: bool) -> dict[str, Any]:
    return {"chat_template_kwargs": {"enable_thinking": thinking}} | ({} if thinking else {"reasoning_effort": "none"})
