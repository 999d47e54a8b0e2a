"""Logged conversations as tasks: what came before the first reply is the task, and the last reply is its answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from localrl.chat.wire import from_wire
from localrl.files import fingerprint
from localrl.records import Message
from localrl.rows.columns import QUESTIONS, answer_of
from localrl.rows.row import Row, lowered, messages_unpacked


def conversation_in(row: Row) -> list[Message] | None:
    """Its messages as they were logged, if they hold a reply and the row sets no task in another way."""
    fields = {"messages": row.value} if isinstance(row.value, list) else row.value
    if not isinstance(fields, dict) or lowered(fields).keys() & set(QUESTIONS):
        return None
    try:
        messages = messages_unpacked(lowered(fields).get("messages"))
    except ValueError:
        return None
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    if _first_reply(messages) == len(messages) or (answer_of(fields) is not None and _role(messages[-1]) == "user"):
        return None
    return messages


def as_task_row(row: Row, messages: list[Message], as_prompt: bool) -> Row:
    """Other columns stay, and an `answer` among them is kept. With `as_prompt`, the messages are its `prompt` too."""
    first, own = _first_reply(messages), row.value if isinstance(row.value, dict) else {}
    value = {name: one for name, one in own.items() if name.strip().lower() != "messages"}
    value |= dict.fromkeys(("messages", "prompt") if as_prompt else ("messages",), messages[:first])
    try:
        question_in(messages)
        replies = [from_wire(_with_content(one)) for one in messages[first:] if _role(one) == "assistant"]
    except ValueError as error:
        return replace(row, problem=f"one of its messages cannot be read: {error}")
    if answer_of(value) is None and "tool_calls" not in replies[-1]:
        value["answer"] = replies[-1]["content"]
    return replace(row, value=value)


def has_follow_ups(messages: Sequence[Message]) -> bool:
    return any(_role(message) == "user" for message in messages[_first_reply(messages) :])


def question_in(messages: Any) -> str:
    """What the user said before the first reply. It is empty for anything but a list of messages."""
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return ""
    asked = (message for message in messages[: _first_reply(messages)] if _role(message) == "user")
    return "\n\n".join(from_wire(_with_content(message))["content"] for message in asked)


def log_id(messages: Sequence[Message]) -> str:
    """The same for all conversations that open with one question, whatever their system prompts and spacing."""
    return f"log-{fingerprint(''.join(question_in(list(messages)).split()))}"


def _first_reply(messages: Sequence[Message]) -> int:
    """A greeting before the user has spoken is no reply."""
    roles = [_role(message) for message in messages]
    asked = roles.index("user") if "user" in roles else len(roles)
    return next((index for index in range(asked, len(roles)) if roles[index] == "assistant"), len(roles))


def _role(message: Message) -> str:
    return str(message.get("role")).strip().lower()


def _with_content(message: Message) -> Message:
    return message | {"content": message.get("content") or ""}
