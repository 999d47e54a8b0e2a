"""Reads a coding agent's log, which has an event on each line, as conversations.

An event holds a message of Anthropic's Messages API under `message`, as Claude Code writes it, or an item of OpenAI's
Responses API under `payload`, as Codex does. Other events are counted by their type.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from localrl.data.messages import Parts, read_message
from localrl.data.spool import Spool
from localrl.rows.fields import Reading, listed
from localrl.rows.row import Row

COLUMN = "events"
_BOOKKEEPING = (
    *("parentUuid", "parentId", "isSidechain", "agentId", "parent_tool_use_id", "promptId", "sourceToolAssistantUUID"),
    *("cwd", "gitBranch", "version", "slug", "userType", "permissionMode", "entrypoint", "stop_sequence"),
    *("isMeta", "isCompactSummary", "isVisibleInTranscriptOnly", "isApiErrorMessage"),
    "toolUseResult",  # It repeats the result, for the agent's own display.
)
_OWNERS = ("sessionId", "session_id", "isSidechain", "agentId", "parent_tool_use_id")
_Event = dict[str, Any]


@dataclass(slots=True)
class _Link:
    """An event's place in its conversation."""

    index: int
    before: "_Link | None"
    thread: int
    prompt: int
    """The index of the user's latest prompt, up to here."""


def is_event(value: Any) -> bool:
    """Whether it is one that holds a message, or opens a session."""
    if not isinstance(value, dict) or "type" not in value:
        return False
    has_item = value["type"] in ("response_item", "session_meta") and isinstance(value.get("payload"), dict)
    return has_item or (isinstance(value.get("message"), dict) and "role" in value["message"])


def conversations_in(rows: Iterable[Row]) -> Iterator[Row]:
    """One for each session, subagent and compacted context. Each is numbered by its first line."""
    stored: Spool[Row] = Spool()
    threads = _Threads()
    for row in rows:
        if problem := row.problem or _damage(row.value):
            threads.break_off()
            yield replace(row, value=None, problem=problem)
        elif threads.add(row.value, len(stored)):
            stored.extend([row])
    conversations = threads.conversations()
    notes = tuple(threads.notes.elements())
    for indexes in conversations:
        members = [stored[index] for index in indexes]
        yield replace(members[0], value={COLUMN: [member.value for member in members]}, notes=notes)
        notes = ()


def messages_in(events: list[Any], reading: Reading) -> list[Parts]:
    """A reply is logged a block at a time, and its calls' results as they come."""
    messages: list[Parts] = []
    replies: dict[str, Parts] = {}
    for number, event in enumerate(events, 1):
        try:
            for id, parts in _messages_of(event, reading):
                if parts.role == "assistant" and id in replies:
                    replies[id].extend(parts)
                    continue
                replies |= {id: parts} if id and parts.role == "assistant" else {}
                place = len(messages)
                while parts.results and place and _is_remark(messages[place - 1]):
                    place -= 1
                messages.insert(place, parts)
        except ValueError as error:
            raise ValueError(f"event {number}: {error}") from None
    return messages


class _Threads:
    """Sorts events into conversations, by the parent that each names, or else by its session."""

    def __init__(self) -> None:
        self.notes = Counter[str]()
        self._links: dict[str, _Link] = {}
        self._tips: dict[int, _Link] = {}
        self._latest: dict[str, int] = {}
        """The thread that each session and subagent is in."""
        self._last = -1
        self._broken: set[int] = set()
        self._answered: set[int] = set()
        self._count = 0

    def add(self, event: _Event, index: int) -> bool:
        """Whether the event is part of a conversation, in which it will have this index."""
        kind, id = event.get("type"), str(event.get("uuid") or event.get("id") or "")
        owner = str([event.get(key) for key in _OWNERS])
        parent = self._links.get(str(event.get("parentUuid") or event.get("parentId")))
        if event.get("uuid") and id in self._links:
            self.notes["log events that repeat an earlier one, left out"] += 1
            return False
        is_root = "parentUuid" in event and not event["parentUuid"]
        if is_root or kind in ("session_meta", "compacted") or event.get("subtype") == "compact_boundary":
            self._latest.pop(owner, None)
            parent = None
        if not (is_event(event) or kind == "compacted") or _is_made_up(event):
            what = "that the agent's program made up" if is_event(event) else f"of type {kind!r:.40} with no message"
            self.notes[f"log events {what}, left out"] += 1
            self._links |= {id: parent} if id and parent else {}
            return False
        self._last = thread = self._latest[owner] = parent.thread if parent else self._latest.get(owner, index)
        if thread in self._broken:
            self.notes["log events after a damaged line, left out"] += 1
            return False
        before, role = self._tips.get(thread), _role_of(event)
        # Parallel calls branch too, so only a prompt that goes back past another is a rewind.
        if role == "user" and parent and before and parent.prompt != before.prompt:
            before = parent
        prompt = before.prompt if before and role != "user" else index
        self._tips[thread] = link = _Link(index, before, thread, prompt)
        self._links |= {id: link} if id else {}
        self._answered |= {thread} if role == "assistant" else set()
        self._count += 1
        return True

    def break_off(self) -> None:
        """What follows a lost line would be learned without part of its context."""
        self._broken.add(self._last)

    def conversations(self) -> list[list[int]]:
        found = []
        for thread, tip in self._tips.items():
            chain = [tip]
            while before := chain[-1].before:
                chain.append(before)
            if thread in self._answered or not self._answered:
                found.append([link.index for link in reversed(chain)])
        self.notes["log events that were rewound or never answered, left out"] += self._count - sum(map(len, found))
        return found


def _damage(event: Any) -> str:
    if not isinstance(event, dict):
        return "it is not an object"
    if is_event(event):
        return ""
    inner = (value for name, value in event.items() if isinstance(value, dict) and name != "payload")
    has_message = any("role" in value or (value is event.get("message") and "content" in value) for value in inner)
    if has_message or event.get("type") in (None, "user", "assistant", "response_item", "session_meta"):
        names = ", ".join([*event, *(event["message"] if isinstance(event.get("message"), dict) else ())])
        return f"it lacks a 'type', or a 'payload' or a 'message' with a 'role' (it has: {names:.200})"
    return ""


def _messages_of(event: Any, reading: Reading) -> Iterator[tuple[str, Parts]]:
    """Each with its id."""
    fields = reading.open(event, "log events")
    kind = fields.take("type")
    fields.unwrap("message", "payload")
    fields.drop(*_BOOKKEEPING)
    if kind == "session_meta":
        fields.unwrap("base_instructions")
        fields.drop("originator", "cli_version", "source", "model_provider", "git")
        if instructions := fields.take("text", "base_instructions", "instructions"):
            yield "", read_message({"role": "system", "content": instructions}, reading)
    elif kind == "compacted":
        for item in listed(fields.take("replacement_history") or {"role": "user", "content": fields.take("message")}):
            if not _is_hosted(item, reading):
                yield "", replace(read_message(item, reading), learned=False)
    elif _is_hosted(fields.values(), reading):
        fields.drop(*fields.unread())
    else:
        yield str(fields.peek("id") or ""), read_message(fields, reading)


def _is_hosted(item: Any, reading: Reading) -> bool:
    """Whether it records something that the provider did, whose content is not in the log. It is then counted."""
    kind = item.get("type") if isinstance(item, dict) else None
    if is_hosted := kind in ("web_search_call", "ghost_snapshot", "compaction", "compaction_summary"):
        reading.notes[f"log events of type {kind!r}, left out"] += 1
    return is_hosted


def _role_of(event: _Event) -> str:
    """A message that carries results is the tool's."""
    inner: _Event = next((event[key] for key in ("message", "payload") if isinstance(event.get(key), dict)), {})
    if any(isinstance(block, dict) and block.get("type") == "tool_result" for block in listed(inner.get("content"))):
        return "tool"
    return str(inner.get("role") or ("assistant" if str(inner.get("type")).endswith("_call") else ""))


def _is_made_up(event: _Event) -> bool:
    """An API error, say, that is shown as if the model had said it."""
    message = event.get("message")
    return bool(event.get("isApiErrorMessage")) or (isinstance(message, dict) and message.get("model") == "<synthetic>")


def _is_remark(parts: Parts) -> bool:
    return parts.role in ("user", "system") and not parts.results
