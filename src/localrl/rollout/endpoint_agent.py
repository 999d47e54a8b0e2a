"""An OpenAI-compatible endpoint as the agent."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from localrl.chat.tool_calls import assistant_message
from localrl.chat.wire import from_wire, to_wire
from localrl.errors import InputError
from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.schema import Recipe
from localrl.records import Episode, Task
from localrl.rollout.asks import Ask, NoReply, Reply
from localrl.rollout.endpoints import client_of

REASONING = ("reasoning_content", "reasoning")
"""Servers differ on the name."""
TOO_LONG = re.compile(r"context[ _](size|length|window)")


class EndpointAgent:
    def __init__(
        self, settings: EndpointSettings, recipe: Recipe | None = None, key_setting: str = "--api-key-env"
    ) -> None:
        """With `recipe`, the model is being scored, so it is held to a local model's limits and thinking."""
        self._key_setting = key_setting
        self._settings = settings
        self._recipe = recipe
        self._refused: set[str] = set()
        self._max_length = recipe.model.max_length if recipe else math.inf
        self._client = client_of(settings, self._key_setting)

    def require_answer(self, setting: str) -> None:
        """Asks once, so that a wrong address or key is found before any long work."""
        probe = Episode(Task("probe", "probe"), 1, opening="Say OK.")
        if isinstance(reply := self._reply(Ask(probe.prompt, (), 0, probe)), NoReply):
            raise InputError(f"{setting}: {reply.error}")

    def reply(self, asks: Sequence[Ask]) -> list[Reply | NoReply]:
        with ThreadPoolExecutor(len(asks)) as threads:
            return list(threads.map(self._reply, asks))

    def _reply(self, ask: Ask) -> Reply | NoReply:
        """An endpoint that only helps keeps its own limits, unless it is to answer with one token."""
        settings, held = self._settings, bool(self._recipe) or ask.max_tokens == 1
        thinking = bool(self._recipe and self._recipe.agent.thinking and not ask.max_tokens)
        request: dict[str, Any] = {
            "model": settings.model,
            "messages": to_wire(ask.messages, REASONING if thinking else ()),
            "temperature": ask.temperature if held and ask.temperature is not None else settings.temperature,
            "max_tokens": ask.max_tokens if held and ask.max_tokens else settings.max_tokens,
            **({"tools": list(ask.tools)} if ask.tools else {}),
            **({"seed": ask.seed % 2**31} if self._recipe else {}),
        }
        try:
            response = self._complete(request, thinking_switches(thinking) if held else {})
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise InputError(f"{settings.base_url} refused the key. Check {self._key_setting}.") from None
        except openai.NotFoundError:
            raise InputError(f"{settings.base_url} has no model '{settings.model}', or needs a final /v1.") from None
        except openai.APIError as error:
            if isinstance(error, openai.BadRequestError) and TOO_LONG.search(error.message):
                return NoReply("out_of_context")
            return NoReply("failed", f"{settings.base_url}: {error.message}".replace(self._client.api_key, "***"))
        if not getattr(response, "choices", None):
            return NoReply("failed", f"{settings.base_url} did not answer with a chat completion.")
        if (getattr(response.usage, "prompt_tokens", None) or 0) + request["max_tokens"] > self._max_length:
            return NoReply("out_of_context")
        choice = response.choices[0]
        try:
            message = from_wire({**choice.message.model_dump(warnings=False), "role": "assistant"})
        except ValueError:  # A malformed call is the model's mistake, and is answered as one.
            message = assistant_message(choice.message.content or "")
        if "tool_calls" in message:  # A turn is one action, and Llama 3.1's template cannot render more.
            del message["tool_calls"][1:]
        thought, closed, rest = message["content"].partition("</think>")
        if closed:
            message.update(content=rest.lstrip(), reasoning_content=thought.strip().removeprefix("<think>").strip())
        billed = getattr(response.usage, "total_tokens", None) or 0
        return Reply(message, cut_off=choice.finish_reason == "length", billed=billed)

    def _complete(self, request: dict[str, Any], switches: dict[str, Any]) -> Any:
        """Servers are told of thinking in different fields, and some refuse those that they do not know."""
        extras = {name: value for name, value in switches.items() if name not in self._refused}
        try:
            return self._client.chat.completions.create(**request, extra_body=extras)
        except openai.APIStatusError as error:
            if not (refused := {name for name in extras if name in error.message}):
                raise
        self._refused |= refused
        return self._complete(request, switches)


def thinking_switches(thinking: bool) -> dict[str, Any]:
    return {"chat_template_kwargs": {"enable_thinking": thinking}} | ({} if thinking else {"reasoning_effort": "none"})
