"""The columns that make a row's prompt. SFT and the environments must read them alike."""

from typing import Any

from localrl.records import Message
from localrl.rows.row import unpacked

QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
MORE_INPUT = ("input", "context")
SYSTEM = ("system", "system_prompt")


def earlier_turns(history: Any) -> list[Message]:
    """Those of a `history` column."""
    pairs = unpacked(history, "its history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("its history is not a list of question and answer pairs")
    return [{"role": r, "content": text} for pair in pairs for r, text in zip(("user", "assistant"), pair, strict=True)]
