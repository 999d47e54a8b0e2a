"""Logged conversations as tasks: what came before the first reply is the task, and the last reply is its answer."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from localrl.chat.wire import from_wire
from localrl.files import fingerprint
from localrl.records import Message
from localrl.rows.columns import QUESTIONS, answer_of
from localrl.rows.feedback import COLUMN, PASS_SCORE, may_be_learned, score_of
from localrl.rows.fields import Fields, Notes, listed
from localrl.rows.row import Row, lowered, messages_unpacked, unpacked


def conversation_in(row: Row, as_prompt: bool) -> list[Message] | None:
    """Its messages as they were logged, if they hold a reply. With `as_prompt`, a question column is asked instead."""
    fields = {"messages": row.value} if isinstance(row.value, list) else row.value
    if not isinstance(fields, dict) or (as_prompt and lowered(fields).keys() & set(QUESTIONS)):
        return None
    try:
        messages = messages_unpacked(lowered(fields).get("messages"))
    except ValueError:
        return None
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    if _first_reply(messages) == len(messages) or (answer_of(fields) is not None and _role(messages[-1]) == "user"):
        return None
    return None if _is_history(fields, messages) else messages


def as_task_row(row: Row, messages: list[Message], as_prompt: bool) -> tuple[Row, bool]:
    """Other columns stay, and an `answer` among them is kept. With `as_prompt`, the messages are its `prompt` too.

    Also says whether it is left with no answer because its reply is marked as bad.
    """
    first, own = _first_reply(messages), row.value if isinstance(row.value, dict) else {}
    value = {name: one for name, one in own.items() if name.strip().lower() != "messages"}
    value |= dict.fromkeys(("messages", "prompt") if as_prompt else ("messages",), messages[:first])
    try:
        question_in(messages)
        replies = [from_wire(_with_content(one)) for one in messages[first:] if _role(one) == "assistant"]
        is_bad = answer_of(value) is None and _is_marked_bad(row, messages)
    except ValueError as error:
        return replace(row, problem=f"its conversation cannot be read: {error}"), False
    if answer_of(value) is None and not is_bad and "tool_calls" not in replies[-1]:
        value["answer"] = replies[-1]["content"]
    return replace(row, value=value), is_bad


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


def _is_marked_bad(row: Row, messages: list[Message]) -> bool:
    """Whether the row or its last reply has a mark for which SFT would not learn that reply."""
    own = row.value if isinstance(row.value, dict) else {}
    last = max(index for index, message in enumerate(messages) if _role(message) == "assistant")
    score = score_of(Fields(own, "rows"), Notes())
    if (score is not None and score < PASS_SCORE) or not may_be_learned(Fields(messages[last], "messages"), Notes()):
        return True
    labels = unpacked(lowered(own).get(COLUMN), f"its '{COLUMN}'") or {}
    try:
        scores = [labels.get("score"), *(turn.get("score") for turn in listed(labels.get("turns"))[-1:])]
        given = [one for one in scores if one is not None]
        is_failure = bool(given) and given[-1] < (labels.get("pass_score") or PASS_SCORE)
        return is_failure or last in listed(labels.get("cut_off"))
    except (AttributeError, TypeError):
        raise ValueError(f"its '{COLUMN}' is not an object with scores") from None


def _is_history(fields: dict[str, Any], messages: list[Message]) -> bool:
    """Whether the row has a question and an answer of its own, to which the messages only lead up."""
    questions = ["".join(one.split()) for name in QUESTIONS if isinstance(one := lowered(fields).get(name), str)]
    if any(questions) and answer_of(fields) is not None:
        with suppress(ValueError):
            said = "".join(from_wire(_with_content(one))["content"] for one in messages if _role(one) == "user")
            return not any(one and one in "".join(said.split()) for one in questions)
    return False


def _first_reply(messages: Sequence[Message]) -> int:
    """A greeting before the user has spoken is no reply."""
    roles = [_role(message) for message in messages]
    asked = roles.index("user") if "user" in roles else len(roles)
    return next((index for index in range(asked, len(roles)) if roles[index] == "assistant"), len(roles))


def _role(message: Message) -> str:
    return str(message.get("role")).strip().lower()


def _with_content(message: Message) -> Message:
    return message | {"content": message.get("content") or ""}
