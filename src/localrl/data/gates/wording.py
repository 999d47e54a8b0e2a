"""Texts as runs of three words, so that case, spacing and most punctuation do not matter."""

import json
import re

from localrl.chat.tool_calls import calls_in
from localrl.records import Message

RUN = 3
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[-+*/<>=]")
"""Chinese and Japanese have no spaces, so each character is one."""


def runs_of(text: str, size: int = RUN) -> set[str]:
    """A shorter text is one run."""
    words = _WORD.findall(text.lower())
    return {" ".join(words[start : start + size]) for start in range(max(len(words) - size + 1, bool(words)))}


def text_of(message: Message) -> str:
    calls = (f"{c.name} {json.dumps(c.arguments, sort_keys=True, ensure_ascii=False)}" for c in calls_in(message))
    return "\n".join([message["content"], *calls])
