"""Reads the action out of a reply, and writes an action as a reply, as text or as a tool call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from localrl.chat.tool_calls import assistant_message, calls_in, parameters_of
from localrl.records import ACT, Action, Message, Tool

_LABELLED = re.compile(r"^[ \t]*action[ \t]*:(.*)$", re.IGNORECASE | re.MULTILINE)
_CALL = re.compile(r"(\w+)(?:\s*\[(.*)\]|\s+(.*))?")


class InvalidAction(Exception):
    """The reply holds no usable action. The message is what the model is told."""


@dataclass(frozen=True)
class ActionFormat:
    style: Literal["text", "tools"]
    offered: Sequence[Tool]

    @property
    def tools(self) -> Sequence[Tool]:
        """The schemas that the prompt carries."""
        return self.offered if self.style == "tools" else ()

    def read(self, reply: Message) -> Action:
        action = self._read_call(reply) if self.style == "tools" else self._read_line(reply["content"])
        schema = parameters_of(action.name, self.offered)
        if schema is None:
            raise InvalidAction(f"There is no tool named {action.name}.")
        if unknown := [key for key in action.arguments if key not in schema["properties"]]:
            raise InvalidAction(f"{action.name} takes no {unknown[0]}.")
        if missing := [key for key in schema["required"] if not str(action.arguments.get(key, "")).strip()]:
            raise InvalidAction(f"{action.name} needs a {missing[0]}.")
        return action

    def write(self, action: Action) -> Message:
        return assistant_message("", [action]) if self.style == "tools" else assistant_message(action.text)

    def _read_call(self, reply: Message) -> Action:
        calls = calls_in(reply)
        if len(calls) != 1:
            raise InvalidAction("Reply with exactly one tool call.")
        return calls[0]

    def _read_line(self, content: str) -> Action:
        """The last line labelled `Action:`, or else the first line."""
        labelled = _LABELLED.findall(content)
        line = (labelled[-1] if labelled else content).strip().partition("\n")[0].strip()
        if not line:
            raise InvalidAction("Reply with one action.")
        match = _CALL.fullmatch(line)
        name = match[1].lower() if match else ACT
        schema = parameters_of(name, self.offered)
        if match is None or schema is None or name == ACT:
            return Action.command(line)
        return Action(name, {next(iter(schema["properties"])): (match[2] or match[3] or "").strip()})
