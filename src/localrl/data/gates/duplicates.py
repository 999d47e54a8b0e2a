"""Two conversations are alike if their replies are, and also what those answer, less the words of a template."""

from collections import Counter
from collections.abc import Iterable, Sequence

from datasketch import LeanMinHash, MinHash, MinHashLSH

from localrl.data.gates.overlap import runs_of, text_of
from localrl.data.transcripts import is_learned
from localrl.files import fingerprint
from localrl.records import Message

_HASHES = 128
_FEWEST_SHARING, _SHARING = 5, 0.05
"""A run that this many rows have, and this share of them, is a template's."""
_MOST_COMPARED = 50


def exactly(messages: Sequence[Message]) -> str:
    return fingerprint([(message["role"], text_of(message).split()) for message in messages])


def _runs(messages: Sequence[Message], learned: bool) -> set[str]:
    return runs_of("\n".join(text_of(message) for message in messages if is_learned(message) == learned))


class Duplicates:
    """An index of the conversations seen so far, which finds near duplicates."""

    def __init__(self, sample: Iterable[Sequence[Message]], similarity: float) -> None:
        """Templates are found in `sample`."""
        self._similarity = similarity
        distinct = {exactly(messages): messages for messages in sample}
        counts = Counter(run for messages in distinct.values() for run in _runs(messages, False))
        least = max(_FEWEST_SHARING, _SHARING * len(distinct))
        self._template = {run for run, count in counts.items() if count >= least}
        self._blank = MinHash(_HASHES)
        self._index = MinHashLSH(min(similarity, 0.95) - 0.15, _HASHES)  # Generous, as each hit is then compared.
        self._exact: dict[str, str] = {}
        self._seen: list[tuple[str, LeanMinHash, LeanMinHash]] = []

    def twin_of(self, messages: Sequence[Message], name: str, remember: bool) -> str:
        """Why it is a duplicate, or nothing. If it is none, it can be remembered under `name`."""
        if first := self._exact.get(key := exactly(messages)):
            return f"it is the same as {first}"
        asked, replies = _runs(messages, False), _runs(messages, True)
        asked = asked - self._template or asked
        given, written, whole = map(self._sketch, (asked, replies, asked | replies))
        for number in sorted(self._index.query(whole))[-_MOST_COMPARED:]:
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
