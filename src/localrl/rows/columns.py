"""The columns that make a row's prompt and its answer. SFT and the environments must read them alike."""

import json
from contextlib import suppress
from typing import Any

from localrl.records import Message
from localrl.rows.row import lowered, unpacked

QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
SYSTEM = ("system", "system_prompt", "system prompt", "systemprompt")
ANSWERS = ("answer", "ground_truth")
REPLIES = ("output", "completion", "response", "answer", "solution", "target")
"""What SFT learns, where `ANSWERS` are what a reply is graded against."""
CONVERSATIONS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "traj", "contents")
ROLES = ("role", "from", "speaker", "sender")
CONTENTS = ("content", "value", "text", "parts", "message", "utterance")
_MORE_INPUT = ("input", "context")
_INSTRUCTED = ("question", "query", "problem")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def whole_question(name: str, question: Any, others: dict[str, Any]) -> str:
    """The column `name`, and then those of the `others` that complete it, which it removes."""
    more = (*(_INSTRUCTED if name == "instruction" else ()), *_MORE_INPUT)
    parts = map(as_text, (question, *(others.pop(column, "") for column in more)))
    return "\n\n".join(part for part in parts if part.strip())


def answer_of(row: dict[str, Any]) -> Any:
    """None if it has none. verl keeps it in the column `reward_model`."""
    fields = lowered(row)
    found = [fields.get(name) for name in ANSWERS]
    with suppress(ValueError):
        if isinstance(inner := unpacked(fields.get("reward_model"), "its reward_model"), dict):
            found.append(inner.get("ground_truth"))
    return next((value for value in found if value is not None and str(value).strip()), None)


def earlier_turns(history: Any) -> list[Message]:
    """Those of a `history` column."""
    pairs = unpacked(history, "its history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("its history is not a list of question and answer pairs")
    return [{"role": r, "content": text} for pair in pairs for r, text in zip(("user", "assistant"), pair, strict=True)]
