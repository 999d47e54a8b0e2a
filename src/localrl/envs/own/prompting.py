"""The prompt of a row."""

import json
from typing import Any

from localrl.chat.wire import from_wire
from localrl.files import fingerprint
from localrl.records import Message, Task
from localrl.rows.columns import QUESTIONS, SYSTEM, earlier_turns, whole_question
from localrl.rows.row import Row, lowered, messages_unpacked


def prompted_task(row: Row, needs_prompt: bool) -> Task:
    """Its `prompt` column, whatever that was called, is text or messages that end with the user's."""
    fields = lowered(row.value)
    columns = {name: value for name, value in row.value.items() if name.strip().lower() != "prompt"}
    kind = str(fields.get("kind") or "").strip() or "task"
    if needs_prompt:
        prompt = _whole_prompt(fields)
        return Task(f"row-{_name_of(prompt)}", kind, row=columns | {"prompt": prompt})
    own = {"prompt": _prompt(fields["prompt"])} if "prompt" in fields else {}
    # To a class, rows with one prompt may be different tasks.
    return Task(f"row-{_name_of(fields)}", kind, row=columns | own)


def _whole_prompt(fields: dict[str, Any]) -> str | list[Message]:
    if not (name := next((name for name in QUESTIONS if name in fields), None)):
        raise ValueError(f"it has none of the columns {', '.join(QUESTIONS)}. It has: {', '.join(fields)}")
    if name == "instruction" and "prompt" in fields:
        raise ValueError("it has both an 'instruction' and a 'prompt'. Remove or rename the one that is not asked")
    prompt = _prompt(fields[name])
    if isinstance(prompt, str):
        prompt = whole_question(name, prompt, {column: value for column, value in fields.items() if column != name})
    if not messages_of(prompt)[-1]["content"].strip():
        raise ValueError("its prompt is empty")
    before = [from_wire(message) for message in earlier_turns(fields.get("history"))]
    system = next((fields[column] for column in SYSTEM if column in fields), None)
    if system and messages_of(prompt)[0]["role"] != "system":
        before.insert(0, {"role": "system", "content": str(system)})
    return [*before, *messages_of(prompt)] if before else prompt


def messages_of(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _prompt(value: Any) -> str | list[Message]:
    value = messages_unpacked(value)
    if not isinstance(value, list):
        if isinstance(value, dict):
            raise ValueError("its prompt is neither text nor a list of messages")
        return str(value)
    messages = [from_wire(lowered(message) if isinstance(message, dict) else message) for message in value]
    if not messages or messages[-1]["role"] != "user":
        raise ValueError("its prompt does not end with a user message")
    return messages


def _name_of(content: Any) -> str:
    return fingerprint(json.dumps(content, sort_keys=True))
