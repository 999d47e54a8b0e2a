"""Reads the action out of a reply, and writes an action as a reply, as text or as a tool call."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from localrl.chat.tool_calls import CALL_OPENINGS, assistant_message, calls_in, parameters_of
from localrl.records import ACT, FINAL, HARNESS_PARAMETERS, Action, Message, Tool

_LABELLED = re.compile(r"^[ \t]*action[ \t]*:(.*)$", re.IGNORECASE | re.MULTILINE)
_CALL = re.compile(r"(\w+)(?:\s*\[(.*)\]|\s+(.*))?")
_ATTEMPTED_CALL = re.compile(
    r'</tool_call>|<function=|<\|python_tag\|>|\A\s*\{\s*"name"\s*:.*"(?:parameters|arguments)"', re.DOTALL
)


class InvalidAction(Exception):
    """The reply holds no usable action. The message is what the model is told."""


class WithheldAction(Exception):
    """The reply calls, by its exact name, a tool that exists and is not on offer."""


def is_malformed_call(text: str) -> bool:
    """For the text of a reply in which no call could be parsed."""
    return any(tag in text for tag in CALL_OPENINGS) or bool(_ATTEMPTED_CALL.search(text))


@dataclass(frozen=True)
class ActionFormat:
    """How a model writes its actions, as text or as tool calls, and which it may take."""

    style: Literal["text", "tools"]
    offered: Sequence[Tool]
    final_answer: bool = False
    """Whether a reply that calls nothing is the last. In text, that needs there to be no tools."""
    withheld: Collection[str] = ()
    several_calls: bool = False
    """Whether a reply may call several of the environment's tools."""

    @property
    def tools(self) -> Sequence[Tool]:
        """The schemas that the prompt carries."""
        return self.offered if self.style == "tools" else ()

    def read_all(self, reply: Message) -> list[Action]:
        """If any of several calls is unusable, none is made."""
        if not self.several_calls or self.style == "text" or len(calls := calls_in(reply)) < 2:
            return [self.read(reply)]
        for call in calls:
            self._refuse_withheld(call.name)
        actions = list(map(self._checked, calls))
        if own := [call.name for call in calls if call.name in HARNESS_PARAMETERS]:
            raise InvalidAction(f"Call {own[0]} in a reply of its own.")
        return actions

    def read(self, reply: Message) -> Action:
        if self._is_final(reply):
            return Action.final(reply["content"])
        return self._checked(self._read_call(reply) if self.style == "tools" else self._read_line(reply["content"]))

    def _checked(self, action: Action) -> Action:
        schema = parameters_of(action.name, self.offered)
        if schema is None:
            name = action.verb if self.style == "text" else action.name
            raise InvalidAction(f"There is no tool named {name}.")
        is_open = schema.get("additionalProperties", False) is not False
        if unknown := [key for key in action.arguments if key not in schema["properties"] and not is_open]:
            raise InvalidAction(f"{action.name} takes no {unknown[0]}.")
        may_be_blank = self.style == "tools" and action.name not in (ACT, *HARNESS_PARAMETERS)
        given = [key for key, value in action.arguments.items() if may_be_blank or str(value).strip()]
        if missing := [key for key in schema.get("required", ()) if key not in given]:
            raise InvalidAction(f"{action.name} needs a {missing[0]}.")
        return action

    def write(self, action: Action) -> Message:
        if action.name == FINAL:
            return assistant_message(action.argument)
        return assistant_message("", [action]) if self.style == "tools" else assistant_message(action.text)

    def lead(self, reply: Message) -> str:
        """The words of a reply that come before its action."""
        content: str = reply["content"]
        if self.style == "tools":
            return content if calls_in(reply) else ""
        start = max((match.start(1) for match in _LABELLED.finditer(content)), default=0)
        return content[: len(content) - len(content[start:].lstrip())]

    def _is_final(self, reply: Message) -> bool:
        """A call that did not parse is no answer."""
        if not self.final_answer or not self.offered:
            return self.final_answer
        return self.style == "tools" and not calls_in(reply) and not is_malformed_call(reply["content"])

    def _refuse_withheld(self, name: str) -> None:
        if name in self.withheld:
            raise WithheldAction(f"It called {name}, which is not on offer.")

    def _read_call(self, reply: Message) -> Action:
        calls = calls_in(reply)
        for call in calls:
            self._refuse_withheld(call.name)
        if self.final_answer and not calls:
            raise InvalidAction("That tool call is malformed.")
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
        self._refuse_withheld(name)
        schema = parameters_of(name, self.offered)
        if match is None or schema is None or name == ACT:
            return Action.command(line)
        return Action(name, {next(iter(schema["properties"])): (match[2] or match[3] or "").strip()})
