"""Reads data as transcripts: OpenAI-style messages and tools, whatever form they had."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, takewhile
from typing import Any

from localrl.chat.wire import to_wire
from localrl.data import events, served
from localrl.data.formats import recognise
from localrl.data.labels import Labels
from localrl.data.message_rows import conversations_in
from localrl.data.messages import Parts, is_message
from localrl.records import Message, Tool
from localrl.rows.feedback import COLUMN
from localrl.rows.fields import Notes, Reading, not_read
from localrl.rows.row import Row
from localrl.rows.sources import files_of, rows_of

_LOOKED_AT = 50
"""A log may open with this many events that are no messages."""


@dataclass(frozen=True)
class Transcript:
    """One row of data, as OpenAI-style messages and tools."""

    row: Row
    """Where it came from."""
    format: str
    messages: list[Message]
    """Calls keep their ids, and a reply that is not to be learned has a `weight` of 0."""
    tools: list[Tool]
    notes: Notes = field(default_factory=Counter)
    labels: Labels = field(default_factory=Labels)

    def as_row(self) -> dict[str, Any]:
        row = {"messages": to_wire(self.messages, ["reasoning_content"])}
        return row | ({"tools": self.tools} if self.tools else {}) | self.labels.column()


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def read_transcripts(source: str) -> Iterator[Transcript | Row]:
    """A row that cannot be used comes back with its `problem`."""
    for row in read_rows(source):
        try:
            yield row if row.problem else transcript_of(row)
        except ValueError as error:
            yield replace(row, value=None, problem=str(error))


def transcript_of(row: Row) -> Transcript:
    written = as_written(row)
    try:
        return paired(written)
    except ValueError as error:
        raise ValueError(f"{error}{not_read(written.notes)}") from None


def without_failures(transcript: Transcript) -> Transcript:
    """Replies whose feedback says that they failed stay only as context, so it may have nothing left to learn."""
    lowest, note = transcript.labels.pass_score, "replies whose feedback says that they failed, not learned"
    return masked(transcript, lambda score: score is not None and score < lowest, note)


def masked(transcript: Transcript, by_feedback: Callable[[float | None], bool], note: str) -> Transcript:
    """With a weight of 0 on each reply whose feedback meets the condition. They are counted under `note`."""
    labels, messages = transcript.labels, transcript.messages
    chosen = {i for i, message in enumerate(messages) if is_learned(message) and by_feedback(labels.feedback_on(i))}
    messages = [message | {"weight": 0} if i in chosen else message for i, message in enumerate(messages)]
    return replace(transcript, messages=messages, notes=transcript.notes + Counter({note: len(chosen)}))


def read_rows(source: str) -> Iterator[Row]:
    """One for each conversation."""
    return (row for file in files_of(source) for row in _gathered(rows_of(file)))


def as_written(row: Row, orphans: bool = False) -> Transcript:
    """With `orphans`, a result that no call awaits is left for the caller to find."""
    reading = Reading(row.notes)
    found = recognise(row.value, reading)
    messages, notes = list[Message](), reading.finish()
    for number, parts in enumerate(found.messages, 1):
        try:
            _append(messages, parts, orphans)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}{not_read(notes)}") from None
    if (found.labels.prompts or found.labels.turns) and len(messages) != len(found.messages):
        raise ValueError(f"its '{COLUMN}' counts messages, and some had to be joined or split to be read")
    format = "hermes" if reading.has_tagged_calls and found.format in ("openai", "sharegpt") else found.format
    return Transcript(replace(row, value=None), format, messages, reading.tools, notes, found.labels)


def paired(written: Transcript) -> Transcript:
    """With results in the order of their calls, and something to learn."""
    messages, notes = written.messages, written.notes
    order_results(messages)
    _keep_unanswerable_as_context(messages, notes)
    if not any(map(is_learned, messages)):
        raise ValueError("it has no assistant message to learn from")
    if not written.tools and any("tool_calls" in message for message in messages):
        notes["conversations that call tools and have no schemas for them"] += 1
    return replace(written, notes=+notes)


def _gathered(rows: Iterator[Row]) -> Iterator[Row]:
    """In a log, and where each row is a message, several rows make a conversation."""
    head: list[Row] = []
    for row in islice(rows, _LOOKED_AT):
        head.append(row)
        if events.is_event(row.value):
            return events.conversations_in(chain(head, rows))
        if not row.problem and not (isinstance(row.value, dict) and "type" in row.value):
            break
    first = next((row.value for row in head if not row.problem), None)
    if served.is_log_line(first):
        return served.conversations_in(chain(head, rows))
    return conversations_in(chain(head, rows)) if is_message(first) else chain(head, rows)


def _append(messages: list[Message], parts: Parts, orphans: bool) -> None:
    for message in parts.messages():
        start = len(messages)
        while start and messages[start - 1]["role"] == "tool":
            start -= 1
        calls = messages[start - 1].get("tool_calls", []) if start else []
        awaited = len(messages) - start < len(calls)
        if message["role"] == "observation":
            message["role"] = "tool" if awaited else "user"
        if message["role"] == "tool":
            if not awaited and not orphans:
                raise ValueError("it is a tool's result, and no call awaits one")
            messages.append(message)
        elif messages and _continues(messages[-1], message):
            both = (messages[-1], message)
            thought = "\n\n".join(one["reasoning_content"] for one in both if "reasoning_content" in one)
            calls = [call for one in both for call in one.get("tool_calls", ())]
            joined = message | {"tool_calls": calls, "reasoning_content": thought}
            messages[-1] |= {key: value for key, value in joined.items() if value not in ("", [])}
        else:
            messages.append(message)


def order_results(messages: list[Message]) -> None:
    """Templates pair results with calls by their order alone."""
    for start, message in enumerate(messages, 1):
        calls = message.get("tool_calls", [])
        results = list(takewhile(lambda result: result["role"] == "tool", messages[start : start + len(calls)]))
        ids, names = [call.get("id") for call in calls], [call["function"]["name"] for call in calls]
        wanted, given = ids, [result.get("tool_call_id") for result in results]
        if not all(ids) or not all(given):
            wanted, given = names, [result.get("name") for result in results]
            if not set(given) <= set(names):
                continue
        if unknown := [key for key in given if key not in wanted]:
            raise ValueError(f"a result answers the call {unknown[0]!r:.60}, which the message before it did not make")
        if Counter(given) != Counter(wanted[: len(given)]):
            raise ValueError("a call has no result, though one after it has")
        keyed = list(zip(given, results, strict=True))
        for place, key in enumerate(wanted[: len(given)], start):
            messages[place] = keyed.pop([known for known, _ in keyed].index(key))[1]


def _continues(last: Message, message: Message) -> bool:
    """Whether the two are one reply, whose thought, text and calls were written as messages of their own."""
    if last["role"] != "assistant" or message["role"] != "assistant":
        return False
    only_thought = not last["content"] and "tool_calls" not in last
    return only_thought or not (message["content"] or "reasoning_content" in message)


def _keep_unanswerable_as_context(messages: list[Message], notes: Notes) -> None:
    asked = False
    for message in messages:
        asked = asked or message["role"] == "user"
        is_empty = not message["content"].strip() and "tool_calls" not in message
        if is_learned(message) and (is_empty or not asked):
            message["weight"] = 0
            notes[f"replies that {'are empty' if asked else 'come before any question'}, kept as context only"] += 1
