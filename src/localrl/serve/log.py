"""Writes the log that `data/served.py` reads. Each server has a file of its own."""

import json
import mmap
import os
import secrets
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from localrl.chat.wire import to_wire
from localrl.data.served import FORMAT, MARK
from localrl.errors import InputError
from localrl.files import fingerprint
from localrl.harness.context import context
from localrl.records import Episode, Message, Tool
from localrl.serve.client import RequestSpec
from localrl.serve.memory import StoredReply
from localrl.serve.requests import RequestError


class Exchange:
    """A whole conversation up to a reply, as it is logged, whatever the window let the model see."""

    def __init__(self, episode: Episode, first: int, spec: RequestSpec) -> None:
        """`first` is the number of the reply's first turn."""
        unbounded = spec.harness.model_copy(update={"window": None, "older": "drop"})
        self.messages = [*context(episode, len(episode.turns) - 1, {}, unbounded), episode.turns[-1].message]
        self.tools: list[Tool] = list(spec.actions.tools)
        self.turn = len(episode.prompt) - 1
        self.learned: list[int] = []
        self.prompts: dict[int, tuple[int, list[Message]]] = {}
        index = len(self.messages) - 1
        for number in reversed(range(first, len(episode.turns))):
            turn = episode.turns[number]
            self.learned[:0] = [index] if turn.valid else []
            if (turn.shown or spec.harness.window) and turn.valid:
                prompt = context(episode, number, turn.shown, spec.harness)
                pairs = enumerate(zip(prompt, self.messages, strict=False))
                kept = next((place for place, (own, whole) in pairs if own != whole), len(prompt))
                self.prompts |= {index: (kept, prompt[kept:])} if prompt != self.messages[:index] else {}
            index -= len(episode.turns[number - 1].messages)

    def mark(self, length: int | None = None) -> tuple[int, str]:
        start = self.messages[:length]
        return len(start), fingerprint(self.tools, [(m["role"], m["content"], m.get("tool_calls")) for m in start])


class Log:
    """This server's log file of replies, errors and feedback, redacted."""

    def __init__(self, folder: Path, redact: Callable[[Any], Any]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot keep logs in {folder}: {error.strerror}.") from None
        if not os.access(folder, os.W_OK):
            raise InputError(f"Cannot keep logs in {folder}: it cannot be written.")
        self.path = folder / f"served-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}.jsonl"
        self._redact = redact
        self._lock = threading.Lock()

    def reply(self, reply: StoredReply, exchange: Exchange, details: dict[str, Any]) -> None:
        """Where the client has changed the past, the line has no parent and holds everything."""
        parent, route = reply.parent, reply.route
        parent = parent if parent and exchange.mark(parent.logged[0]) == parent.logged else None
        start = parent.logged[0] if parent else 0
        line = {
            "id": reply.id,
            "conversation": reply.conversation,
            "parent": parent and parent.id,
            "model": route.model.name,
            "tier": route.model.tier,
            "demand": round(route.demand, 4),
            "features": {name: round(value, 4) for name, value in route.features.items()},
            **self._redact(details),
            "turn": exchange.turn,
            "length": len(exchange.messages),
            "learned": exchange.learned,
            **({} if parent else {"tools": self._redact(exchange.tools)}),
            "messages": self._written(exchange.messages, start),
        }
        prompts = {
            index: {"kept": kept, "added": self._written([*exchange.messages[:kept], *added], kept)}
            for index, (kept, added) in exchange.prompts.items()
        }
        self._append(self.path, "reply", line | ({"prompts": prompts} if prompts else {}))

    def error(self, id: str, conversation: str, refusal: RequestError) -> None:
        line = {"id": id, "conversation": conversation, "code": refusal.code, "message": self._redact(str(refusal))}
        self._append(self.path, "error", line)

    def feedback(self, id: str, said: dict[str, Any]) -> bool:
        """It goes in the file that has the reply, which may be an earlier server's. False if none has."""
        for path in sorted(self.path.parent.glob("served-*.jsonl"), key=lambda p: (p == self.path, p), reverse=True):
            with self._lock:
                found = _has_reply(path, id)
            if found:
                self._append(path, "feedback", {"id": id} | self._redact(said))
                return True
        return False

    def _written(self, messages: list[Message], start: int) -> list[dict[str, Any]]:
        redacted = [self._redact(message) | {"role": message["role"]} for message in messages[start:]]
        return to_wire([*messages[:start], *redacted], ["reasoning_content"])[start:]

    def _append(self, path: Path, kind: str, fields: dict[str, Any]) -> None:
        """A line is written whole before its reply is sent, or not at all. One that a kill tore is closed off."""
        line = {"format": FORMAT, MARK: kind, "time": datetime.now(UTC).isoformat(timespec="milliseconds")} | fields
        data = json.dumps(line).encode() + b"\n"
        try:
            with self._lock, open(path, "a+b", buffering=0, opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                size = file.seek(0, os.SEEK_END)
                data = data if not size or os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n" + data
                try:
                    while data:
                        data = data[file.write(data) :]
                except OSError:
                    file.truncate(size)
                    raise
        except OSError as error:
            raise RequestError(507, "log_failed", f"The log cannot be written: {error.strerror}.") from None


def _has_reply(path: Path, id: str) -> bool:
    """Feedback usually follows its reply closely, so the search starts at the end."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.rfind(f'"id": {json.dumps(id)}, "conversation": '.encode()) >= 0
