"""The agents that play a dry run in the model's place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from localrl.chat.format import ChatFormat, RenderError
from localrl.envs.own.answers import final_answer
from localrl.records import ACT, Action, Tokens
from localrl.rollout.agents.model import last_sequence
from localrl.rollout.requests import Agent, Completion, CompletionError, CompletionRequest, Polled
from localrl.rollout.spec import EpisodeSpec
from localrl.rows.columns import answer_of, as_text

_EXAMPLES = {"integer": 1, "number": 1, "boolean": False, "array": [], "null": None}


class StandIn:
    """Calls one tool with made-up arguments, another in each episode, and then gives the row's answer."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self._spec = spec
        self._calls = 0

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Completion | CompletionError]:
        return [self._next(request) for request in requests]

    def _next(self, request: CompletionRequest) -> Completion | CompletionError:
        env, episode = self._spec.env, request.episode
        tools = [tool["function"] for tool in env.tools or request.tools]
        tools = [tool for tool in tools if tool["name"] not in self._spec.harness_actions]
        if tools and not episode.turns:
            tool, self._calls = tools[self._calls % len(tools)], self._calls + 1
            action = Action(tool["name"], _example(tool.get("parameters", {}) | {"type": "object"}))
            return Completion(self._spec.actions.write(Action.command("look") if action.name == ACT else action))
        if not env.final_answer:
            return CompletionError("lost")
        answer = answer_of(episode.task.row)
        answer = answer[0] if isinstance(answer, list) and answer else answer
        text = "Done." if answer is None else final_answer(as_text(answer)).strip()
        return Completion(self._spec.actions.write(Action.final(text)))


class AsIfSampled:
    """Gives another agent's replies the tokens and the limits that the model's would have. It keeps the requests."""

    def __init__(self, agent: Agent, chat: ChatFormat | None, max_length: int, max_reply_tokens: int) -> None:
        self.requests: list[CompletionRequest] = []
        self.longest_prompt = self.longest_reply = 0
        self._agent, self._chat, self._limit = agent, chat, max_length - max_reply_tokens

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Polled]:
        self.requests += requests
        return [self._measured(*pair) for pair in zip(requests, self._agent.reply(requests), strict=True)]

    def _measured(self, request: CompletionRequest, reply: Polled) -> Polled:
        if not self._chat or not isinstance(reply, Completion):
            return reply
        message = {key: one for key, one in reply.message.items() if self._chat.thinking or key != "reasoning_content"}
        try:
            prompt, written = self._chat.target(request.messages, message, request.tools)
        except RenderError as error:
            return CompletionError("failed", str(error))
        self.longest_prompt = max(self.longest_prompt, len(prompt))
        self.longest_reply = max(self.longest_reply, len(written))
        if len(prompt) > self._limit:
            return CompletionError("out_of_context")
        return replace(reply, tokens=Tokens.after(last_sequence(request.episode), prompt, written))


def _example(schema: Any) -> Any:
    """A value that fits a JSON schema, with only the required properties."""
    if not isinstance(schema, dict):
        return "example"
    if choices := schema.get("enum") or schema.get("examples"):
        return choices[0]
    if options := schema.get("anyOf"):
        return _example(options[0])
    kind = next(iter(kinds), "") if isinstance(kinds := schema.get("type"), list) else kinds
    if kind == "object":
        return {name: _example(schema.get("properties", {}).get(name)) for name in schema.get("required") or ()}
    return _EXAMPLES.get(str(kind), "example")
