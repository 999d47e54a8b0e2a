"""Recognises a row's format, and finds its messages and tools."""

from dataclasses import dataclass
from typing import Any

from localrl.data.labels import COLUMN
from localrl.data.messages import Notes, is_message
from localrl.rows.columns import QUESTIONS, SYSTEM, as_text, earlier_turns, whole_question
from localrl.rows.row import lowered, messages_unpacked, unpacked

_LISTS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns")
_ANSWERS = ("output", "completion", "response", "answer", "solution", "target")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class ParsedRow:
    """A row's format, and its messages, tools and labels before they are normalized."""

    format: str
    messages: list[Any]
    """As they were written."""
    tools: Any = None
    labels: Any = None


def recognise(row: Any, notes: Notes) -> ParsedRow:
    if isinstance(row, list):
        return ParsedRow("mini-swe-agent" if _acts_in_bash(row) else _chat_format(row), row)
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    fields = lowered(row)
    if str(fields.get("schema_version", "")).upper().startswith("ATIF") or {"agent", "steps"} <= fields.keys():
        return _atif(fields, notes)
    if "trajectory" in fields and "messages" not in fields:
        return ParsedRow(
            "swe-agent", _list(fields, "history" if "history" in fields else "trajectory"), fields.get("tools")
        )
    if "messages" in fields and str(fields.get("trajectory_format", "")).startswith("mini-swe-agent"):
        messages = _list(fields, "messages")
        kept = [message for message in messages if not (isinstance(message, dict) and message.get("role") == "exit")]
        notes["exit records, which no model saw, left out"] += len(messages) - len(kept)
        return ParsedRow("mini-swe-agent", kept, fields.get("tools"))
    if {"chosen", "rejected"} <= fields.keys():
        raise ValueError("it is a preference pair (chosen, rejected), and SFT needs one reply")

    system, tools = _take(fields, SYSTEM)[1], _take(fields, ("tools", "functions"))[1]
    labels = fields.pop(COLUMN, None)
    if name := next((name for name in _LISTS if name in fields), None):
        messages = _list(fields, name)
        format = _chat_format(messages)
        del fields[name]
    else:
        format, messages = _pair(fields, notes)
    first = lowered(messages[0]) if messages and isinstance(messages[0], dict) else {}
    if system and str(first.get("role", first.get("from"))).lower() == "system":
        notes["rows with a system message, whose system column is not used"] += 1
    elif system:
        messages = [{"role": "system", "content": system}, *messages]
    notes.update(f"rows whose column '{name:.40}' is not used" for name, value in fields.items() if value != "")
    return ParsedRow(format, messages, tools, labels)


def _pair(fields: dict[str, Any], notes: Notes) -> tuple[str, list[Any]]:
    """It removes the fields that it reads."""
    columns = ", ".join(fields)[:200] or "none"
    asked, question = _take(fields, QUESTIONS)
    answered, answer = _take(fields, _ANSWERS)
    if not asked or not answered:
        raise ValueError(
            f"its columns ({columns}) are of no known format. Expected a 'messages' list, "
            "'conversations', 'instruction' and 'output', 'prompt' and 'completion', or an agent's trajectory"
        )
    if not str(answer).strip():
        raise ValueError(f"its '{answered}' is empty")
    messages = earlier_turns(_take(fields, ("history",))[1])
    prompt, completion = _as_messages(question), _as_messages(answer)
    if prompt is None and isinstance(question, dict | list) and type(answer) is type(question) and not completion:
        raise ValueError("its columns hold whole lists of values. From pandas, write to_json(orient='records')")
    if (prompt is None and isinstance(question, dict | list)) or (
        completion is None and isinstance(answer, dict | list)
    ):
        notes["rows whose question or answer is not text, read as its JSON"] += 1
    if prompt is None:
        if not (text := whole_question(asked, question, fields)):
            raise ValueError(f"its '{asked}' is empty")
        prompt = [{"role": "user", "content": text}]
    else:  # As in TRL, only the completion is learned.
        prompt = [message | {"weight": 0} for message in prompt]
    if completion is None:
        completion = [
            {"role": "assistant", "content": as_text(answer), "reasoning_content": _take(fields, _THOUGHTS)[1]}
        ]
    return "alpaca" if asked in ("instruction", "input") else "prompt-completion", messages + prompt + completion


def _atif(fields: dict[str, Any], notes: Notes) -> ParsedRow:
    messages: list[Any] = []
    for step in _list(fields, "steps"):
        if not isinstance(step, dict):
            raise ValueError("one of its steps is not an object")
        step = lowered(step)
        role = str(step.get("source")).strip().lower()
        if role == "system" and any(message["role"] != "system" for message in messages):
            role = "user"
            notes["system steps after the start, read as the user's, since templates take one system prompt"] += 1
        carried = {key: step[key] for key in ("tool_calls", "reasoning_content") if key in step}
        messages.append(
            {"role": role, "content": step.get("message", ""), "weight": int(not step.get("is_copied_context"))}
            | carried
        )
        observation = step.get("observation") or {}
        results = observation.get("results") or [] if isinstance(observation, dict) else observation
        for result in results if isinstance(results, list) else [results]:
            result = result if isinstance(result, dict) else {"content": result}
            notes["references to a subagent's trajectory, which is not read"] += bool(
                result.get("subagent_trajectory_ref")
            )
            if result.get("content") is not None or result.get("source_call_id"):
                role = "tool" if result.get("source_call_id") else "observation"
                messages.append(
                    {"role": role, "content": result.get("content") or "", "tool_call_id": result.get("source_call_id")}
                )
    agent = unpacked(fields.get("agent"), "its agent") if str(fields.get("agent")).startswith("{") else None
    return ParsedRow("atif", messages, agent.get("tool_definitions") if isinstance(agent, dict) else None)


def _chat_format(messages: list[Any]) -> str:
    return "sharegpt" if messages and isinstance(messages[0], dict) and "from" in lowered(messages[0]) else "openai"


def _acts_in_bash(messages: list[Any]) -> bool:
    """mini-swe-agent's older files are a bare list of messages."""
    return "<returncode>" in str(messages[3:4])


def _as_messages(value: Any) -> list[Any] | None:
    value = [value] if is_message(value) else messages_unpacked(value)
    is_messages = value and isinstance(value, list) and all(isinstance(m, dict) and "role" in lowered(m) for m in value)
    return value if is_messages else None


def _list(fields: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(value := unpacked(fields.get(name), f"its '{name}'"), list):
        raise ValueError(f"its '{name}' is not a list")
    return [
        unpacked(item, f"an item of its '{name}'") if isinstance(item, str) and item[:1] == "{" else item
        for item in value
    ]


def _take(fields: dict[str, Any], names: tuple[str, ...]) -> tuple[str, Any]:
    name = next((name for name in names if name in fields), "")
    return name, fields.pop(name) if name else None
