"""Conversations for SFT, from OpenAI-style JSONL or from won episodes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from localrl.chat.wire import from_wire
from localrl.errors import InputError
from localrl.files import open_text
from localrl.harness.context import context
from localrl.records import Episode, Message, Tool
from localrl.rollout.loop import Rules
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_episodes


@dataclass(frozen=True)
class Conversation:
    source: str
    """Where it came from, for messages to the user."""
    exchanges: list[tuple[list[Message], Message]]
    """Each reply to learn, after the messages that it answers."""
    tools: Sequence[Tool]

    @property
    def uses_tools(self) -> bool:
        messages, reply = self.exchanges[-1]
        return bool(self.tools) or any("tool_calls" in m or m["role"] == "tool" for m in (*messages, reply))


def from_episode(episode: Episode, rules: Rules) -> Conversation:
    """A teacher's invalid actions stay in the context, and are not imitated."""
    if not rules.agent.thinking:  # The model will play without thinking, so it must learn without the teacher's.
        turns = [replace(turn, message=_without_reasoning(turn.message)) for turn in episode.turns]
        episode = replace(episode, turns=turns)
    exchanges = [
        (context(episode, number, turn.shown, rules.harness.window), turn.message)
        for number, turn in enumerate(episode.turns)
        if turn.valid
    ]
    return Conversation(f"the demonstration of {episode.task.id}", exchanges, rules.actions.tools)


def from_run(folder: RunFolder, stage: str, rules: Rules) -> Iterator[Conversation]:
    """The latest episodes that a stage's model played, or else those that it learned from."""
    for pattern in (f"eval-{stage}.jsonl", f"{stage}-*.jsonl", "demonstrations-*.jsonl"):
        for path in sorted(folder.episodes.glob(pattern))[-1:]:
            once_each = {episode.task.id: episode for episode in read_episodes(path)}
            conversations = (from_episode(episode, rules) for episode in once_each.values())
            yield from (conversation for conversation in conversations if conversation.exchanges)


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def read_conversations(path: Path) -> list[Conversation]:
    conversations = list(_read(path))
    if not conversations:
        raise InputError(f"{path} holds no conversations.")
    return conversations


def _read(path: Path) -> Iterator[Conversation]:
    with open_text(path) as stream:
        for number, line in enumerate(stream, 1):
            if not line.strip():
                continue
            source = f"{path}, line {number}"
            try:
                row = json.loads(line)
                json.dumps(row, ensure_ascii=False).encode()
                yield _conversation(row, source)
            except (json.JSONDecodeError, RecursionError) as error:
                raise InputError(f"{source}: not valid JSON ({error}). Write one conversation on each line.") from None
            except UnicodeEncodeError:
                raise InputError(f"{source}: it holds half of an escaped surrogate pair, which is not text.") from None
            except ValueError as error:
                raise InputError(f"{source}: {error}.") from None


def _conversation(row: Any, source: str) -> Conversation:
    if not isinstance(row, dict) or not isinstance(row.get("messages"), list):
        raise ValueError("expected an object with a 'messages' list, as in OpenAI's fine-tuning format")
    if row.get("functions"):
        raise ValueError("it has the old 'functions' field. Write 'tools'")
    messages: list[Message] = []
    exchanges = []
    for number, raw in enumerate(row["messages"], 1):
        try:
            message = from_wire(raw)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
        if raw.get("weight") not in (None, 0, 1):
            raise ValueError(f"message {number}: its weight must be 0 or 1")
        if message["role"] == "assistant" and raw.get("weight") != 0:
            if not messages:
                raise ValueError("it opens with the assistant's message, which answers nothing")
            exchanges.append((list(messages), message))
        messages.append(message)
    if not exchanges:
        raise ValueError("it has no assistant message to learn from")
    return Conversation(source, exchanges, _tools(row.get("tools") or []))


def _tools(tools: Any) -> list[Tool]:
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("'tools' is not a list of function schemas")
    schemas = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if not all(isinstance(tool["function"], dict) and "name" in tool["function"] for tool in schemas):
        raise ValueError("a tool has no function name")
    return schemas
