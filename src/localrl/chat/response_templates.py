"""Tool calls that transformers reads, from a description of their form that it calls a response template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from localrl.chat.tool_calls import decode_arguments
from localrl.records import Action, Tool

_CALL = {"function": {"name": "{name}", "arguments": "{content}"}}
_MISTRAL_LIST = {
    "open": "[TOOL_CALLS]",
    "content": "json",
    "transform_each": True,
    "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
}
"""Mistral 7B and Nemo: `[TOOL_CALLS][{"name": ..., "arguments": ..., "id": ...}]`."""
_MISTRAL_NAMED = {
    "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
    "close_pattern": r"(?=\[TOOL_CALLS\])",
    "repeats": True,
    "content": "json",
    "transform": _CALL,
}
"""Mistral Small and Ministral 3: `[TOOL_CALLS]NAME[ARGS]{...}`."""


@dataclass(frozen=True)
class TemplateParser:
    """A `Parser` for one family's calls, which begin with `opening`. `family` is vLLM's name for the same form."""

    family: str
    opening: str
    calls: dict[str, Any] = field(compare=False)

    def __call__(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[Action]]:
        from transformers.utils.chat_parsing import parse_response

        content, opening, rest = text.partition(self.opening)
        fields = {"tool_calls": self.calls, "content": {"content": "text", "repeats": True, "join": "\n"}}
        try:
            message = parse_response(opening + rest, {"start_anchor": opening or " ", "fields": fields}, prefix="")
        except (ValueError, KeyError, RecursionError):
            return text, []
        functions = [call["function"] for call in message.get("tool_calls", ())]
        found = [(one["name"], decode_arguments(one["arguments"])) for one in functions]
        calls = [Action(name, given) for name, given in found if isinstance(name, str) and given is not None]
        if not calls or len(calls) < len(found) or self.opening in (after := message.get("content", "")):
            return text, []
        return f"{content.strip()}\n{after}".strip(), calls


def template_parsers() -> Iterator[TemplateParser]:
    """TRL is imported only if Mistral's do not fit."""
    yield TemplateParser("mistral", "[TOOL_CALLS]", _MISTRAL_LIST)
    yield TemplateParser("mistral", "[TOOL_CALLS]", _MISTRAL_NAMED)
    from trl.chat_template_utils import gemma4_template

    calls: dict[str, Any] = gemma4_template["fields"]["tool_calls"]
    yield TemplateParser("gemma4", "<|tool_call>", calls | {"open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)"})
