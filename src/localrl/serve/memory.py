"""What the server remembers of its replies, and how it knows which one a request goes on from.

A client sends its whole history each time, without the harness's calls, which it never saw. So each reply is kept with
the calls before it and the workspace after it. None is ever changed, which makes a retry or a branch safe.
Nothing of one user's is found for another.
"""

import json
import secrets
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate

from localrl.chat.tool_calls import calls_in
from localrl.files import fingerprint
from localrl.harness.belief import Belief
from localrl.harness.workspace import Progress
from localrl.records import Message, Turn
from localrl.serve.requests import CONVERSATION, Request
from localrl.serve.router import Route

_MOST_REPLIES = 1000
"""Of one conversation."""


@dataclass(frozen=True, eq=False)
class StoredReply:
    """A reply that was sent, with the harness's calls before it and the workspace after it."""

    id: str
    user: str
    conversation: str
    parent: "StoredReply | None" = field(repr=False)
    seen: Message
    """The reply as the client got it."""
    key: str
    """Stands for all that the client then had."""
    hidden: str
    """Stands for all that the model then had, and the client had not."""
    turns: list[Turn]
    """The harness's, and last the reply."""
    guidance: dict[str, str]
    belief: Belief
    progress: Progress
    route: Route
    logged: tuple[int, str]
    """The number of messages in its log's conversation, and their fingerprint."""

    def lineage(self) -> Iterator["StoredReply"]:
        stored: StoredReply | None = self
        while stored:
            yield stored
            stored = stored.parent


@dataclass(frozen=True)
class ConversationPosition:
    """Where a request stands: its conversation, and the stored replies that it continues."""

    user: str
    conversation: str
    key: str
    """Stands for the request's messages."""
    last: StoredReply | None = None
    known: dict[int, StoredReply] = field(default_factory=dict)
    """By the index of the request's message that each is."""

    def key_after(self, reply: Message) -> str:
        return _chained(self.key, reply)

    def hidden_after(self, turns: Sequence[Turn]) -> str:
        said = [(t.message["content"], t.message.get("reasoning_content"), t.action, t.observation) for t in turns]
        return fingerprint(self.last and self.last.hidden, said)


def new_call_id(conversation: str) -> str:
    """It names its conversation, where that fits in OpenAI's 40 characters, so the files are found after a restart."""
    return f"call_{secrets.token_hex(6)}" + (f"_{conversation}" if _is_ours(conversation) else "")


class ReplyStore:
    """The replies of the latest conversations, indexed so that a request's history finds them."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._conversations: OrderedDict[tuple[str, str], deque[StoredReply]] = OrderedDict()
        self._index: dict[str, list[StoredReply]] = {}
        self._continued: set[str] = set()
        self._shared: set[str] = set()
        """Keys that a forgotten reply had too, with another hidden state."""
        self._lock = threading.Lock()

    @contextmanager
    def position_of(self, request: Request) -> Iterator[ConversationPosition]:
        """A reply that is being continued is taken, unless that fails."""
        with self._lock:
            position = self._find(request)
            taken = {position.last.id} - self._continued if position.last else set()
            self._continued |= taken
        try:
            yield position
        except BaseException:
            with self._lock:
                self._continued -= taken
            raise

    def keep(self, reply: StoredReply) -> None:
        with self._lock:
            replies = self._conversations.setdefault((reply.user, reply.conversation), deque())
            self._conversations.move_to_end((reply.user, reply.conversation))
            replies.append(reply)
            for name in _names(reply.seen, reply.key):
                self._index.setdefault(name, []).append(reply)
            if len(replies) > _MOST_REPLIES:
                self._forget(replies.popleft())
            if len(self._conversations) > self._most:
                for old in self._conversations.popitem(last=False)[1]:
                    self._forget(old)

    def latest(self, conversation: str, user: str | None) -> list[StoredReply]:
        """The last reply of each conversation of that name. With no `user`, it may be anyone's."""
        with self._lock:
            named = (replies[-1] for (_, name), replies in self._conversations.items() if name == conversation)
            return [reply for reply in named if user in (None, reply.user)]

    def _forget(self, reply: StoredReply) -> None:
        self._continued.discard(reply.id)
        if any(twin.hidden != reply.hidden for twin in self._index[reply.key]):
            self._shared.add(reply.key)
        for name in _names(reply.seen, reply.key):
            self._index[name].remove(reply)
            if not self._index[name]:
                del self._index[name]
                self._shared.discard(name)

    def _find(self, request: Request) -> ConversationPosition:
        messages, named, user = request.messages, request.conversation, request.owner
        keys = list(accumulate(messages, _chained, initial=fingerprint(named, user)))[1:]
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        carried = [id.rpartition("_")[2] for index in replies for id in _ids(messages[index])]
        stated = named or next(filter(_is_ours, reversed(carried)), "")
        for index in reversed(replies):
            found = [stored for name in _names(messages[index], keys[index]) for stored in self._index.get(name, ())]
            found = [stored for stored in found if stored.user == user]
            exact = [stored for stored in found if not named and set(_ids(stored.seen)) & set(_ids(messages[index]))]
            found = exact or [stored for stored in found if not stated or _is_of(stored, stated)]
            # Where the history fits replies whose hidden states differ, any of them may be a stranger's.
            has_twin = len({stored.hidden for stored in found}) > 1 or (not stated and keys[index] in self._shared)
            if found and (named or exact or not has_twin):
                free = [stored for stored in found if stored.id not in self._continued]
                last = (free or found)[-1]
                conversation = last.conversation if named or free else _new_conversation()
                return ConversationPosition(user, conversation, keys[-1], last, _aligned(messages[: index + 1], last))
        if replies and (own := self._conversations.get((user, named))):  # The client has rewritten its history.
            return ConversationPosition(user, named, keys[-1], own[-1], _aligned(messages, own[-1]))
        return ConversationPosition(user, stated or _new_conversation(), keys[-1])


def _new_conversation() -> str:
    return f"c-{secrets.token_hex(8)}"


def _is_of(reply: StoredReply, conversation: str) -> bool:
    """A branch still has the call ids of the conversation that it left."""
    return any(stored.conversation == conversation for stored in reply.lineage())


def _is_ours(conversation: str) -> bool:
    return conversation.startswith("c-") and len(conversation) == 18 and bool(CONVERSATION.fullmatch(conversation))


def _aligned(messages: Sequence[Message], last: StoredReply) -> dict[int, StoredReply]:
    """Goes back through both. A reply that the client wrote itself is passed over."""
    known: dict[int, StoredReply] = {}
    by_id = {id: stored for stored in last.lineage() for id in _ids(stored.seen)}
    expected: StoredReply | None = last
    for index, message in reversed(list(enumerate(messages))):
        alike = expected if expected and _gist(message) == _gist(expected.seen) else None
        stored = alike or next((by_id[id] for id in _ids(message) if id in by_id), None)
        if stored and len(calls_in(message)) == len(calls_in(stored.seen)):
            known[index], expected = stored, stored.parent
    return known


def _ids(message: Message) -> list[str]:
    return [call["id"] for call in message.get("tool_calls", ()) if "id" in call]


def _names(reply: Message, key: str) -> list[str]:
    return [*_ids(reply)[:1], key]


def _gist(message: Message) -> str:
    """Clients drop reasoning, trim text and write arguments anew."""
    calls = [(call.name, call.arguments) for call in calls_in(message)]
    text = "" if calls else message["content"] or message.get("refusal", "")
    return json.dumps([message["role"], text.strip(), calls], sort_keys=True)


def _chained(key: str, message: Message) -> str:
    return fingerprint(key, _gist(message))
