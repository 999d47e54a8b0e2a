"""What reading some data found."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from localrl import console
from localrl.data.transcripts import Transcript, is_learned, read_transcripts, without_failures
from localrl.errors import InputError
from localrl.rows.row import Row

_MOST_NAMED = 10
_MOST_NOTES = 200


@dataclass
class DataStatistics:
    """Reads transcripts, and counts their formats, contents and rejected rows."""

    formats: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    rejected: list[Row] = field(default_factory=list)

    def read(self, source: str) -> Iterator[Transcript]:
        """A row is counted once the caller has had its turn to `reject` it.

        One in which every reply failed is counted, and not given to the caller.
        """
        empty = True
        for found in read_transcripts(source):
            empty, before = False, len(self.rejected)
            if isinstance(found, Row):
                self.rejected.append(found)
                continue
            found = without_failures(found)
            if any(map(is_learned, found.messages)):
                yield found
            if len(self.rejected) == before:
                self._count(found)
        if empty:
            raise InputError(f"{source} holds no conversations.")

    def reject(self, transcript: Transcript, problem: str) -> None:
        self.rejected.append(Row(transcript.row.file, transcript.row.number, problem=problem))

    def report(self) -> dict[str, Any]:
        formats = [name for name, _ in self.formats.most_common()]
        return {
            "format": formats[0] if formats else None,
            "conversations": self.formats.total(),
            "rejected": [{"row": row.number, "reason": row.problem, "file": str(row.file)} for row in self.rejected],
            "formats": dict(self.formats),
            **{name: self.counts[name] for name in ("replies", "tool_calls", "reasoning")},
            "notes": dict(+self.notes),
        }

    def rejections(self) -> str:
        lines = [f"\n  {row.place}: {row.problem}." for row in self.rejected[:_MOST_NAMED]]
        more = "\n  `localrl data check FILE --json` lists them all." * (len(self.rejected) > _MOST_NAMED)
        total = self.formats.total() + len(self.rejected)
        return f"{len(self.rejected)} of {total} rows cannot be used:{''.join(lines)}{more}"

    def settle(self, skip_bad_rows: bool) -> None:
        """For a run, which stops at bad rows unless it is told not to."""
        if self.rejected and not (skip_bad_rows and self.formats):
            advice = "\nMend them, or leave them out with sft.skip_bad_rows=true." * bool(self.formats)
            raise InputError(self.rejections() + advice)
        if self.formats and not self.counts["replies"]:
            raise InputError("There is nothing to learn: the feedback on every reply says that it failed.")

    def announce(self) -> None:
        if self.rejected:
            console.warn(self.rejections())
        for note, count in (+self.notes).items():
            console.say(f"In sft.data, {note}: {count}.")

    def _count(self, transcript: Transcript) -> None:
        self.formats[transcript.format] += 1
        for note, count in transcript.notes.items():  # Their number is bounded, whatever the columns are called.
            self.notes[note if note in self.notes or len(self.notes) < _MOST_NOTES else "further notes"] += count
        self.counts["with_tools"] += bool(transcript.tools)
        for message in transcript.messages:
            self.counts["replies"] += is_learned(message)
            self.counts["tool_calls"] += len(message.get("tool_calls", ()))
            self.counts["reasoning"] += "reasoning_content" in message

    @property
    def uses_tools(self) -> bool:
        return bool(self.counts["with_tools"] or self.counts["tool_calls"])
