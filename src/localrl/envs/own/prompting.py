"""The prompt of a row."""

import json
from typing import Any

from localrl.chat.wire import from_wire
from localrl.files import fingerprint
from localrl.records import Message, Task
from localrl.rows.row import Row, lowered, messages_unpacked

_COLUMNS = ("prompt", "question", "problem", "query", "instruction")


def prompted_task(row: Row, needs_prompt: bool) -> Task:
    """Its `prompt` column, whatever that was called, is text or messages that end with the user's."""
    fields = lowered(row.value)
    columns = {name: value for name, value in row.value.items() if name.strip().lower() != "prompt"}
    kind = str(fields.get("kind") or "").strip() or "task"
    name = next((name for name in _COLUMNS if name in fields and (needs_prompt or name == "prompt")), None)
    if name is None:
        if needs_prompt:
            raise ValueError(f"it has none of the columns {', '.join(_COLUMNS)}. It has: {', '.join(fields)}")
        return Task(f"row-{_name_of(fields)}", kind, row=columns)
    prompt = _prompt(fields[name])
    if needs_prompt and isinstance(prompt, str):  # As SFT reads the same columns.
        prompt = "\n\n".join([prompt, *(str(fields[more]) for more in ("input", "context") if fields.get(more))])
    if needs_prompt and fields.get("system") and messages_of(prompt)[0]["role"] != "system":
        prompt = [{"role": "system", "content": str(fields["system"])}, *messages_of(prompt)]
    if needs_prompt and not messages_of(prompt)[-1]["content"].strip():
        raise ValueError("its prompt is empty")
    # To a class, rows with one prompt may be different tasks.
    return Task(f"row-{_name_of(prompt if needs_prompt else fields)}", kind, row=columns | {"prompt": prompt})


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
