"""Duplicates, and overlap with evaluation tasks. Both go by runs of three words, so case and spacing do not matter."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from datasketch import LeanMinHash, MinHash, MinHashLSH

from localrl.chat.tool_calls import calls_in
from localrl.data.transcripts import is_learned
from localrl.files import fingerprint
from localrl.records import Message

_RUN = 3
_HASHES = 128
_FEWEST_SHARING, _SHARING = 5, 0.05
"""A line that this many rows have, and this share of them, is a template's."""
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[-+*/<>=]")
"""Chinese and Japanese have no spaces, so each character is one."""


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _runs(text: str) -> set[str]:
    words = _words(text)
    return {" ".join(words[start : start + _RUN]) for start in range(max(len(words) - _RUN + 1, bool(words)))}


def _text(message: Message) -> str:
    calls = (
        f"{call.name} {json.dumps(call.arguments, sort_keys=True, ensure_ascii=False)}" for call in calls_in(message)
    )
    return "\n".join([message["content"], *calls])


def _given(messages: Sequence[Message]) -> list[str]:
    return [line for message in messages if not is_learned(message) for line in _text(message).split("\n")]


def _exactly(messages: Sequence[Message]) -> str:
    return fingerprint([(message["role"], _text(message).split()) for message in messages])


class Duplicates:
    """Two conversations are alike if their replies are, and also what those answer, less the lines of a template."""

    def __init__(self, conversations: Iterable[Sequence[Message]], similarity: float) -> None:
        self._similarity = similarity
        distinct, counts = set[str](), Counter[int]()
        for messages in conversations:
            if (key := _exactly(messages)) not in distinct:
                distinct.add(key)
                counts.update(set(map(hash, _given(messages))))
        least = max(_FEWEST_SHARING, _SHARING * len(distinct))
        self._template = {line for line, count in counts.items() if count >= least}
        self._blank = MinHash(_HASHES)
        self._index = MinHashLSH(min(similarity, 0.95) - 0.15, _HASHES)  # Generous, as each hit is then compared.
        self._exact: dict[str, str] = {}
        self._seen: list[tuple[str, LeanMinHash, LeanMinHash]] = []

    def twin_of(self, messages: Sequence[Message], name: str, remember: bool) -> str:
        """Why it is a duplicate, or nothing. If it is none, it can be remembered under `name`."""
        if first := self._exact.get(key := _exactly(messages)):
            return f"it is the same as {first}"
        lines = _given(messages)
        own = [line for line in lines if hash(line) not in self._template and line.strip()] or lines
        asked = _runs("\n".join(own))
        replies = _runs("\n".join(_text(message) for message in messages if is_learned(message)))
        given, written, whole = map(self._sketch, (asked, replies, asked | replies))
        for number in sorted(self._index.query(whole)):
            other, *sketches = self._seen[number]
            if (alike := min(given.jaccard(sketches[0]), written.jaccard(sketches[1]))) >= self._similarity:
                return f"it is about {alike:.0%} like {other}"
        if remember:
            self._exact[key] = name
            self._index.insert(len(self._seen), whole)
            self._seen.append((name, given, written))
        return ""

    def _sketch(self, runs: set[str]) -> LeanMinHash:
        sketch = self._blank.copy()
        sketch.update_batch([run.encode() for run in runs or {""}])
        return LeanMinHash(sketch)


class Overlap:
    """A task has leaked if one message holds most of each of its lines.

    By lines, because tasks in one room or of one form differ in a single line. Those that most tasks have do not count.
    """

    def __init__(self, tasks: Mapping[str, str], share: float) -> None:
        self._share = share
        counts = Counter(line for text in set(tasks.values()) for line in set(text.split("\n")))
        most = max(len(tasks) / 2, _FEWEST_SHARING)
        self._lines: dict[str, list[set[str]]] = {}
        self._short: dict[str, str] = {}
        for name, text in tasks.items():
            lines = [line for line in text.split("\n") if len(_words(line)) >= _RUN]
            if len(_words(text)) < _RUN:
                self._short[" ".join(_words(text))] = name
            else:
                self._lines[name] = list(
                    map(_runs, [line for line in lines if counts[line] <= most] or lines or [text])
                )
        self._holders: defaultdict[str, list[str]] = defaultdict(list)
        for name, runs in self._lines.items():  # A leak has some of every line, so one line will do to find it.
            for run in min(runs, key=len):
                self._holders[run].append(name)

    def leak_in(self, messages: Sequence[Message]) -> str:
        for number, message in enumerate(messages if self._lines or self._short else (), 1):
            runs = _runs(_text(message))
            named = dict.fromkeys(name for run in sorted(runs & self._holders.keys()) for name in self._holders[run])
            leaked = [name for name in named if all(len(x & runs) >= self._share * len(x) for x in self._lines[name])]
            if len(runs) == 1 and message["role"] == "user" and (text := min(runs)) in self._short:
                leaked.append(self._short[text])
            if leaked:
                return f"message {number} holds the evaluation task {leaked[0]}"
        return ""
