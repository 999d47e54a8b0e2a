"""An OpenAI-compatible endpoint as the agent."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from localrl.chat.tool_calls import assistant_message
from localrl.chat.wire import from_wire, to_wire
from localrl.errors import InputError
from localrl.recipe.schema import EndpointSettings
from localrl.rollout.loop import Ask, NoReply, Reply


class EndpointAgent:
    def __init__(self, settings: EndpointSettings) -> None:
        # Always explicit: left to itself, the client would send OPENAI_API_KEY to whatever address it is given.
        key = os.environ.get(settings.api_key_env) if settings.api_key_env else "no-key"
        if not key:
            raise InputError("sft.teacher.api_key_env names an environment variable that is not set.")
        self._settings = settings
        self._client = openai.OpenAI(base_url=settings.base_url, api_key=key, timeout=settings.timeout)

    def reply(self, asks: Sequence[Ask]) -> list[Reply | NoReply]:
        with ThreadPoolExecutor(len(asks)) as threads:
            return list(threads.map(self._reply, asks))

    def _reply(self, ask: Ask) -> Reply | NoReply:
        settings = self._settings
        request: dict[str, Any] = {
            "model": settings.model,
            "messages": to_wire(ask.messages),
            "temperature": settings.temperature,
            "max_tokens": settings.max_tokens,
            **({"tools": list(ask.tools)} if ask.tools else {}),
        }
        try:
            response = self._client.chat.completions.create(**request)
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise InputError(f"{settings.base_url} refused the key. Check sft.teacher.api_key_env.") from None
        except openai.NotFoundError:
            raise InputError(f"{settings.base_url} has no model '{settings.model}', or needs a final /v1.") from None
        except openai.APIError as error:
            return NoReply("failed", f"{settings.base_url}: {error.message}".replace(self._client.api_key, "***"))
        if not getattr(response, "choices", None):
            return NoReply("failed", f"{settings.base_url} did not answer with a chat completion.")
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
        return Reply(message, cut_off=choice.finish_reason == "length")
