"""The reply that a client gets, which may take the model several turns. Text goes out as soon as it is certain."""

from collections.abc import Callable, Sequence

from localrl.chat.thought_tags import THOUGHT_TAGS
from localrl.chat.tool_calls import CALL_OPENINGS
from localrl.records import Message

FIELDS = ("reasoning_content", "content")
_HELD_WITH_TOOLS = ("{", "<|python_tag|>", " ", "\n")
"""A reply that starts so may be a bare call, or be trimmed once its calls are parsed."""


class StreamWriter:
    """Sends the new text of a reply as it grows, and joins the text of its turns."""

    def __init__(self, send: Callable[[str, str], None]) -> None:
        self.whole = dict.fromkeys(FIELDS, "")
        self._send = send
        self._turn = dict.fromkeys(FIELDS, "")

    def write(self, message: Message) -> None:
        """`message` holds all of this turn's text so far. Only what is new is sent."""
        for name, sent in self._turn.items():
            text = message.get(name) or ""
            if len(text) > len(sent) and text.startswith(sent):
                piece = ("\n\n" if self.whole[name] and not sent else "") + text[len(sent) :]
                self._turn[name] = text
                self.whole[name] += piece
                self._send(name, piece)

    def next_turn(self) -> None:
        self._turn = dict.fromkeys(FIELDS, "")


def settled(partial: Message, stops: Sequence[str], has_tools: bool) -> Message:
    """As much of an unfinished reply as the finished one is sure to begin with."""
    content = partial["content"]
    opening = content.lstrip()
    if any(tags.opening.startswith(opening) for tags in THOUGHT_TAGS) or (
        has_tools and any(content.startswith(mark) or mark.startswith(content) for mark in _HELD_WITH_TOOLS)
    ):
        content = ""
    return {
        "reasoning_content": _before(partial.get("reasoning_content", ""), [tags.closing for tags in THOUGHT_TAGS]),
        "content": _before(content, [*stops, *CALL_OPENINGS * has_tools]),
    }


def until(text: str, marks: Sequence[str]) -> str:
    return text[: min((text.index(mark) for mark in marks if mark and mark in text), default=len(text))]


def _before(text: str, marks: Sequence[str]) -> str:
    """Also drops an end that may grow into a mark, or into a character of several tokens."""
    text = until(text, marks).rstrip("\ufffd")
    begun = [size for mark in marks for size in range(1, min(len(mark), len(text) + 1)) if text.endswith(mark[:size])]
    return text[: len(text) - max(begun, default=0)].rstrip()
