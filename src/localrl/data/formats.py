"""Recognises a row's format, and finds its messages, tools and labels.

Each adapter takes the fields that it knows from the row, and returns its format's name and the messages, or None if
the row is not of its kind.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from localrl.data import events
from localrl.data.labels import Labels
from localrl.data.messages import MEDIA, Parts, is_message, read_message, read_messages
from localrl.data.tools import read_tools
from localrl.rows.columns import (
    CONVERSATIONS,
    QUESTIONS,
    REPLIES,
    ROLES,
    SYSTEM,
    as_text,
    earlier_turns,
    whole_question,
)
from localrl.rows.feedback import COLUMN, may_be_learned, score_of
from localrl.rows.fields import Fields, Reading, listed
from localrl.rows.row import messages_unpacked, unpacked

_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_ASKERS = ("human", "user", *QUESTIONS)
_CHOICES = ("choices", "candidates")
_Found = tuple[str, list[Parts]] | None


@dataclass(frozen=True)
class ParsedRow:
    """A row's format, its messages before they are joined and paired, and its labels."""

    format: str
    messages: list[Parts]
    labels: Labels = field(default_factory=Labels)


def recognise(row: Any, reading: Reading) -> ParsedRow:
    if isinstance(row, list):
        format = "mini-swe-agent" if "<returncode>" in str(row[3:4]) else _chat_format(row)
        return ParsedRow(format, read_messages(_turns(row, reading), reading))
    if not isinstance(row, dict):
        raise ValueError("it is not an object")
    fields = reading.open(row, "rows")
    if isinstance(request := fields.peek("request", "body"), dict) and request.keys() & {*CONVERSATIONS, "input"}:
        fields.unwrap("request", "body")
    if fields.has("chosen") and fields.has("rejected"):
        raise ValueError("it is a preference pair (chosen, rejected), and SFT needs one reply")
    if fields.peek(*MEDIA) not in (None, "", [], "[]") and "<image>" in str(row):
        raise ValueError(f"it has {fields.first(*MEDIA)}, and only text can be learned")
    reading.tools = read_tools(fields.take("tools", "functions"), reading)
    system = _system(fields.take(*SYSTEM, "system_instruction"), reading)
    adapters = (_atif, _event_log, _agent_trajectory, _chat, _calls_as_answers, _pair)
    format, messages = next(filter(None, (adapter(fields, reading) for adapter in adapters)))
    if system and messages and messages[0].role == "system":
        reading.notes["rows with a system message, whose system column is not used"] += 1
    else:
        messages = system + messages
    labels = Labels.read(unpacked(fields.take(COLUMN), f"its '{COLUMN}'"))
    if (score := score_of(fields, reading.notes)) is not None:
        labels.score = score if labels.score is None else min(score, labels.score)
    return ParsedRow(format, messages, labels)


def _atif(fields: Fields, reading: Reading) -> _Found:
    is_named = str(fields.peek("schema_version")).upper().startswith("ATIF")
    if not is_named and not (fields.has("agent") and fields.has("steps")):
        return None
    fields.drop("schema_version")
    if str(fields.peek("agent")).startswith("{"):
        agent = reading.open(unpacked(fields.take("agent"), "its agent"), "agents")
        agent.drop("name", "version")
        reading.tools = reading.tools or read_tools(agent.take("tool_definitions"), reading)
    messages: list[Any] = []
    for step in (reading.open(step, "steps") for step in _list(fields, "steps")):
        step.add({"message": ""})
        messages.append(step)
        if isinstance(results := step.take("observation") or None, dict):
            results = reading.open(results, "observations").take("results")
        for raw in listed(results):
            result = reading.open(raw if isinstance(raw, dict) else {"content": raw}, "results")
            if (id := result.take("source_call_id")) or result.has("content"):
                result.add({"role": "tool" if id else "observation", "tool_call_id": id, "content": ""})
                messages.append(result)
    return "atif", _with_one_system_prompt(read_messages(messages, reading), reading)


def _event_log(fields: Fields, reading: Reading) -> _Found:
    if not any(map(events.is_event, listed(fields.peek(events.COLUMN)))):
        return None
    return "event-log", _with_one_system_prompt(events.messages_in(fields.take(events.COLUMN), reading), reading)


def _agent_trajectory(fields: Fields, reading: Reading) -> _Found:
    if fields.has("trajectory") and not fields.has("messages"):
        if isinstance(fields.peek("target"), bool):  # Whether the patch resolved the issue.
            fields.add({"resolved": fields.take("target")})
        messages = _list(fields, fields.first("history", "trajectory"))
        fields.drop("trajectory")  # It repeats the history.
        return "swe-agent", read_messages(messages, reading)
    if fields.has("messages") and str(fields.peek("trajectory_format")).startswith("mini-swe-agent"):
        fields.drop("trajectory_format")
        messages = _list(fields, "messages")
        kept = [message for message in messages if not (isinstance(message, dict) and message.get("role") == "exit")]
        reading.notes["exit records, which no model saw, left out"] += len(messages) - len(kept)
        return "mini-swe-agent", read_messages(kept, reading)
    return None


def _chat(fields: Fields, reading: Reading) -> _Found:
    """A list of messages. If it ends before a reply, another column may hold that."""
    if not (name := fields.first(*CONVERSATIONS)):
        return None
    if fields.has(*QUESTIONS) and isinstance(text := fields.peek(name), str) and not text.lstrip().startswith("["):
        return None
    written = _list(fields, name)
    messages = read_messages(_turns(written, reading), reading)
    if messages and messages[0].role != "system":
        messages = _system(fields.take("instructions"), reading) + messages
    if messages and messages[-1].role != "assistant" and fields.peek(*REPLIES, *_CHOICES) not in (None, ""):
        messages += _reply(fields, reading)
    return "gemini" if name == "contents" else _chat_format(written), messages


def _calls_as_answers(fields: Fields, reading: Reading) -> _Found:
    """xLAM's rows."""
    if not (reading.tools and fields.has("answers") and fields.has(*QUESTIONS)):
        return None
    question = _question(fields, reading)
    return "xlam", [*question, read_message({"role": "tool_call", "content": fields.take("answers")}, reading)]


def _pair(fields: Fields, reading: Reading) -> _Found:
    """A prompt and its reply, each as text or as messages. A logged call of the Responses API is one too."""
    if not fields.has(*QUESTIONS) or not fields.has(*REPLIES, *_CHOICES):
        raise ValueError(
            f"its columns ({', '.join(fields.values())[:200] or 'none'}) are of no known format. Expected a 'messages' "
            "list, 'conversations', 'instruction' and 'output', 'prompt' and 'completion', or an agent's trajectory"
        )
    asked = fields.present(*QUESTIONS)[0]
    question, answer = fields.peek(asked), fields.peek(*REPLIES)
    is_text = not _as_messages(question) and not _as_messages(answer) and not _is_response(answer)
    if is_text and isinstance(question, dict | list) and type(answer) is type(question):
        raise ValueError("its columns hold whole lists of values. From pandas, write to_json(orient='records')")
    if asked == "input" and not is_text:
        system = _system(fields.take("instructions"), reading)
        return "responses", system + _question(fields, reading) + _reply(fields, reading)
    format = "alpaca" if asked in ("instruction", "input") else "prompt-completion"
    return format, _question(fields, reading) + _reply(fields, reading)


def _question(fields: Fields, reading: Reading) -> list[Parts]:
    earlier = read_messages(earlier_turns(fields.take("history")), reading)
    question = fields.take(asked := fields.present(*QUESTIONS)[0])
    if prompt := _as_messages(question):  # As in TRL, only the completion is learned.
        return earlier + [replace(parts, learned=False) for parts in read_messages(prompt, reading)]
    others = fields.values()
    text = whole_question(asked, question, others)
    fields.drop(*(name for name in fields.values() if name not in others))
    if not text:
        raise ValueError(f"its '{asked}' is empty")
    _note_json("question", question, reading)
    return [*earlier, read_message({"role": "user", "content": text}, reading)]


def _reply(fields: Fields, reading: Reading) -> list[Parts]:
    """Text, messages, or an API's whole response."""
    name = fields.first(*REPLIES, *_CHOICES)
    answer = fields.take(name)
    if _is_response(answer):
        response = reading.open(answer, "responses")
        is_whole = may_be_learned(response, reading.notes)
        return [replace(parts, learned=parts.learned and is_whole) for parts in _reply(response, reading)]
    if name in _CHOICES:
        if not isinstance(answer, list) or not answer or not isinstance(answer[0], dict):
            raise ValueError(f"it has no reply, and its '{name}' are not those of an API's response")
        reading.notes[f"{name} after the first, left out"] += len(answer) - 1
        (choice := reading.open(answer[0], "messages")).unwrap("message", "content")
        return [read_message(choice, reading)]
    if completion := _as_messages(answer):
        return read_messages(completion, reading)
    if not str(answer).strip() or (answer == [] and fields.has("status")):
        raise ValueError(f"its '{name}' is empty")
    _note_json("answer", answer, reading)
    reply = {"role": "assistant", "content": as_text(answer), "reasoning_content": fields.take(*_THOUGHTS)}
    return [read_message(reply, reading)]


def _note_json(noun: str, value: Any, reading: Reading) -> None:
    """Its fields show whether it is the user's own object, or messages in a form that is not known."""
    if isinstance(value, dict | list):
        first = next(iter(listed(value)), None)
        names = f" (with {', '.join(first):.80})" if isinstance(first, dict) else ""
        reading.notes[f"rows whose {noun} is not text, read as its JSON{names}"] += 1


def _is_response(value: Any) -> bool:
    """An answer may be an object of the user's own, with fields of the same names."""
    if not isinstance(value, dict):
        return False
    first = next(iter(listed(value.get("choices") or value.get("candidates"))), None)
    choice = Fields(first if isinstance(first, dict) else {}, "")
    has_message = isinstance(choice.peek("message", "content"), dict) or choice.has("finish_reason")
    return has_message or (isinstance(value.get("output"), list) and bool(_as_messages(value["output"])))


def _system(value: Any, reading: Reading) -> list[Parts]:
    if not value:
        return []
    if not isinstance(value, dict) or "parts" not in value:
        return [read_message({"role": "system", "content": value}, reading)]
    return [read_message(value | {"role": "system"}, reading)]


def _with_one_system_prompt(messages: list[Parts], reading: Reading) -> list[Parts]:
    kept: list[Parts] = []
    for parts in messages:
        if parts.role == "system" and len(kept) == 1 and kept[0].role == "system":
            kept[0].extend(parts)
        elif parts.role == "system" and kept:
            kept.append(replace(parts, role="user"))
            reading.notes["system steps after the start, read as the user's, since templates take one"] += 1
        else:
            kept.append(parts)
    return kept


def _turns(items: list[Any], reading: Reading) -> list[Any]:
    """With two messages for each item that holds a question and its answer, as ms-swift and XTuner write them."""
    messages = []
    for item in items:
        is_plain = not isinstance(item, dict) or "role" in item or "from" in item or "type" in item
        if is_plain or (fields := Fields(item, "")).has(*ROLES) or not fields.has(*_ASKERS):
            messages.append(item)
            continue
        pair = reading.open(item, "turns")
        messages += [{"role": "system", "content": system}] if (system := pair.take(*SYSTEM)) else []
        messages.append({"role": "user", "content": pair.take(*_ASKERS)})
        if (answer := pair.take("assistant", "gpt", "bot", *REPLIES)) is not None:
            messages.append({"role": "assistant", "content": answer, "weight": may_be_learned(pair, reading.notes)})
    return messages


def _chat_format(messages: list[Any]) -> str:
    first = Fields(messages[0] if messages and isinstance(messages[0], dict) else {}, "")
    if first.has(*ROLES):
        return "sharegpt" if first.has("from") else "openai"
    return "langchain" if first.has("type") else "pairs"


def _as_messages(value: Any) -> list[Any]:
    """Nothing, if it is not a message or a list of them. A list may be stored as text."""
    items = listed(messages_unpacked(value))
    if not all(isinstance(item, dict) for item in items):
        return []
    # An answer may be an object of the user's own that has a `from` or a `sender`.
    return items if any(is_message(item) and _is_surely_message(Fields(item, "")) for item in items) else []


def _is_surely_message(fields: Fields) -> bool:
    return fields.has("role", "type") or (fields.has("from") and fields.has("value") and len(fields.unread()) == 2)


def _list(fields: Fields, name: str) -> list[Any]:
    if not isinstance(value := unpacked(fields.take(name), f"its '{name}'"), list):
        raise fields.lacks(f"its '{name}' is not a list")
    return [
        unpacked(item, f"an item of its '{name}'") if isinstance(item, str) and item[:1] == "{" else item
        for item in value
    ]
