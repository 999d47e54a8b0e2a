"""Conversations for SFT, from data or from won episodes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from localrl.chat.tool_calls import calls_in
from localrl.chat.wire import from_wire
from localrl.data.transcripts import Transcript, is_learned
from localrl.harness.context import context
from localrl.records import Episode, Message, Tool
from localrl.rollout.spec import EpisodeSpec
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_episodes


@dataclass(frozen=True)
class Conversation:
    """The replies to learn from one conversation, each with its prompt."""

    source: str
    """Where it came from, for messages to the user."""
    exchanges: list[tuple[list[Message], Message]]
    """Each reply to learn, after the messages that it answers."""
    tools: Sequence[Tool]
    demand: float | None = None
    """Where its row says."""

    @property
    def uses_tools(self) -> bool:
        last = (m for messages, reply in self.exchanges[-1:] for m in (*messages, reply))
        return bool(self.tools) or any("tool_calls" in m or m["role"] == "tool" for m in last)


def from_episode(episode: Episode, spec: EpisodeSpec) -> Conversation:
    """A teacher's invalid actions stay in the context, and are not imitated."""
    turns = [
        turn if turn.tokens or turn.results else replace(turn, message=_renderable(turn.message))
        for turn in episode.turns
    ]
    if not spec.agent.thinking:  # The model will play without thinking, so it must learn without the teacher's.
        turns = [replace(turn, message=_less(turn.message, "reasoning_content")) for turn in turns]
    episode = replace(episode, turns=turns)
    exchanges = [
        (context(episode, number, turn.shown, spec.harness), turn.message)
        for number, turn in enumerate(episode.turns)
        if turn.valid
    ]
    return Conversation(f"the demonstration of {episode.task.id}", exchanges, spec.actions.tools)


def conversations_of(episode: Episode, spec: EpisodeSpec) -> list[Conversation]:
    """One, unless the user's own agent played it, and offered different tools in different requests."""
    if not (requests := list(episode.requests())):
        return [from_episode(episode, spec)]
    by_tools: dict[str, Conversation] = {}
    for (messages, tools), turn in zip(requests, episode.turns, strict=True):
        if turn.valid:
            empty = Conversation(f"the demonstration of {episode.task.id}", [], tools)
            by_tools.setdefault(repr(tools), empty).exchanges.append((messages, turn.message))
    return list(by_tools.values())


def from_run(folder: RunFolder, stage: str, spec: EpisodeSpec) -> Iterator[Conversation]:
    """The latest episodes that a stage's model played, or else those that it learned from."""
    for pattern in (f"eval-{stage}.jsonl", f"{stage}-*.jsonl", "demonstrations-*.jsonl"):
        for path in sorted(folder.episodes.glob(pattern))[-1:]:
            once_each = {episode.task.id: episode for episode in read_episodes(path)}
            conversations = (one for episode in once_each.values() for one in conversations_of(episode, spec))
            yield from (conversation for conversation in conversations if conversation.exchanges)


def _renderable(message: Message) -> Message:
    """Several calls that were refused become text, as Llama 3.1's template refuses more than one."""
    if len(calls := calls_in(message)) < 2:
        return message
    lines = [json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in calls]
    return _less(message, "tool_calls") | {"content": "\n".join([message["content"], *lines]).strip()}


def _less(message: Message, left_out: str) -> Message:
    return {key: value for key, value in message.items() if key != left_out}


def from_transcript(transcript: Transcript) -> Conversation:
    messages = [from_wire(message) for message in transcript.messages]
    learned = (i for i, m in enumerate(transcript.messages) if is_learned(m))
    prompts = {
        index: [*messages[: prompt.kept], *map(from_wire, prompt.added)]
        for index, prompt in transcript.labels.prompts.items()
    }
    exchanges = [(prompts.get(index) or messages[:index], messages[index]) for index in learned]
    return Conversation(transcript.row.place, exchanges, transcript.tools, transcript.labels.demand)
