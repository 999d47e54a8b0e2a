"""An OpenAI-compatible endpoint as the agent."""

import threading
from dataclasses import dataclass

from localrl import console
from localrl.chat.tool_calls import assistant_message
from localrl.chat.wire import from_wire, to_wire
from localrl.errors import InputError
from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.model import AgentSettings
from localrl.records import Episode, Message, Task
from localrl.rollout.agents import client
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest, ThreadedAgent

_HIDDEN_REASONING = 8192
"""Tokens for the reasoning that `max_completion_tokens` counts, which would otherwise leave none for the reply."""
_SCORED_SECONDS = 1800.0
"""A server may answer the waiting episodes one after another."""


@dataclass(frozen=True)
class _Scoring:
    """What a model that is being scored is held to, as a local model would be."""

    thinking: bool
    max_length: int


class EndpointAgent(ThreadedAgent):
    """A model at an endpoint, which plays, teaches or judges."""

    def __init__(
        self, settings: EndpointSettings, key_setting: str = "--api-key-env", scoring: _Scoring | None = None
    ) -> None:
        self.settings = settings
        self._key_setting = key_setting
        self._scoring = scoring
        self._warned: set[str] = set()
        self._warning = threading.Lock()
        self._client = client.ChatClient(settings, key_setting)

    def require_answer(self, setting: str) -> None:
        """Sends one request, so that a wrong address or key is found before any long work."""
        probe = Episode(Task("probe", "probe"), 1, opening="Say OK.")
        if isinstance(reply := self._reply(CompletionRequest(probe.prompt, (), 0, probe)), CompletionError):
            raise InputError(f"{setting}: {reply.error}")

    def _reply(self, request: CompletionRequest) -> Completion | CompletionError:
        """A teacher or a judge keeps its own limit and temperature, unless it is to answer with one token."""
        settings, scoring = self.settings, self._scoring
        held = bool(scoring) or request.max_tokens == 1
        thinking = bool(scoring and scoring.thinking and not request.max_tokens)
        limit = request.max_tokens if held and request.max_tokens else settings.max_tokens
        temperature = request.temperature if held and request.temperature is not None else settings.temperature
        messages = to_wire(request.messages, client.REASONING if thinking else ())
        body: client.Body = {"model": settings.model, "messages": messages}
        body |= {"tools": list(request.tools)} if request.tools else {}
        optional = client.thinking_switches(thinking) if held else {}
        if scoring:
            optional["seed"] = request.seed % 2**31
        elif request.tools:  # A turn is one action. A model that is being scored gets no such help.
            optional["parallel_tool_calls"] = False
        limits = {"max_tokens": limit, "max_completion_tokens": limit + _HIDDEN_REASONING}
        try:
            reply = self._client.complete(body, optional, limits, wanted={"temperature": temperature})
        except client.ContextOverflow:
            problem = f"A conversation is over the context length of {settings.model} at {settings.base_url}."
            self._warn_once(f"{problem} Raise it there: in Ollama, with OLLAMA_CONTEXT_LENGTH or the model's num_ctx.")
            return CompletionError("out_of_context", problem)
        except client.EndpointError as error:
            if error.status in (401, 403):
                raise InputError(f"{settings.base_url} refused the key. Check {self._key_setting}.") from None
            if error.status == 404:
                problem = f"{settings.base_url} has no model '{settings.model}', or needs a final /v1."
                raise InputError(problem) from None
            return CompletionError("failed", f"{settings.base_url} {error}")
        if "temperature" in self._client.refused:
            self._warn_once(f"{settings.model} refuses a temperature, so it samples at its own.")
        if "max_tokens" in self._client.refused and scoring:
            self._warn_once(f"{settings.model} refuses max_tokens, so it is not held to agent.max_reply_tokens.")
        if scoring and reply.usage["prompt_tokens"] + limit > scoring.max_length:
            return CompletionError("out_of_context")
        return Completion(_message_of(reply), reply.cut_off, billed=reply.usage["total_tokens"])

    def _warn_once(self, text: str) -> None:
        with self._warning:
            if text not in self._warned:
                self._warned.add(text)
                console.warn(text)


def scored_agent(
    address: str, model: str | None, api_key_env: str | None, agent: AgentSettings, max_length: int, temperature: float
) -> EndpointAgent:
    """An endpoint that is evaluated, under the same limits and thinking mode as a local model."""
    settings = client.named_endpoint(
        address, model, api_key_env, temperature=temperature, max_tokens=agent.max_reply_tokens, timeout=_SCORED_SECONDS
    )
    return EndpointAgent(settings, scoring=_Scoring(agent.thinking, max_length))


def _message_of(reply: client.ChatReply) -> Message:
    """With all its calls. A malformed one is the model's mistake, and is left in the text as a local model's is."""
    message = assistant_message(reply.content or reply.refusal, reasoning=reply.reasoning)
    try:
        message = from_wire(message | {"tool_calls": reply.calls})
    except ValueError:
        attempts = "".join(f"<tool_call>{call['name']} {call['arguments']}" for call in reply.calls)
        message = assistant_message(message["content"] + attempts)
    thought, closed, rest = message["content"].partition("</think>")
    if closed:
        message.update(content=rest.lstrip(), reasoning_content=thought.strip().removeprefix("<think>").strip())
    return message
