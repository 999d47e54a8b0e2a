"""Keeps a control token that a message quotes from being tokenized as that token.

A tokenizer finds its control tokens anywhere in a rendered prompt, so a web page that holds `<|im_end|>` could end a
tool's result and speak as the user. Before rendering, each quoted token gets a mark after its first character. The
prompt is then tokenized in pieces, which end at the marks.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any
from uuid import uuid4

from localrl.records import Message, Tool

MARK = uuid4().hex
"""No text holds it, and no template's escaping changes it."""
_ASKED_FOR = {"<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"}
"""The model writes these itself, and a prompt names them to ask for them. They are text only in a tool's result."""
_PREFIX = 3


class Quoting:
    """Marks the quotes of one tokenizer's control tokens: its special tokens, and the tags that its template writes."""

    def __init__(self, tokenizer: Any) -> None:
        template = str(tokenizer.chat_template)
        tokens = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content[:1] in "<[" and token.content in template)
        }
        self._in_results, self._elsewhere = _Marker(tokens), _Marker(tokens - _ASKED_FOR)

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        return [(self._in_results if one["role"] == "tool" else self._elsewhere).marked(one) for one in messages]

    def tools(self, tools: Sequence[Tool]) -> list[Tool]:
        return [self._elsewhere.marked(tool) for tool in tools]


class _Marker:
    """Tokens are found by their first characters, as a vocabulary may have thousands."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._by_prefix: dict[str, list[str]] = {}
        for token in tokens:
            if len(token) >= _PREFIX and not token.isspace():
                self._by_prefix.setdefault(token[:_PREFIX], []).append(token)
        starts = (f"{re.escape(prefix[0])}(?={re.escape(prefix[1:])})" for prefix in self._by_prefix)
        self._start = re.compile("|".join(starts) or "(?!)")

    def marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._start.sub(self._mark, value)
        if isinstance(value, dict):
            return {self.marked(key): self.marked(inner) for key, inner in value.items()}
        return [self.marked(inner) for inner in value] if isinstance(value, list | tuple) else value

    def _mark(self, match: re.Match[str]) -> str:
        text, at = match.string, match.start()
        return match[0] + MARK * text.startswith(tuple(self._by_prefix[text[at : at + _PREFIX]]), at)
