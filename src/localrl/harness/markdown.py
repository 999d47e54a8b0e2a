"""Experience as Markdown that a person can edit. It is read back without loss."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from localrl.errors import InputError, suggest
from localrl.files import check_format
from localrl.harness.entries import BestScaffold, Entry, Key, Kind
from localrl.recipe.scaffold import Scaffold

FORMAT = 1
_KINDS: dict[str, Kind] = {
    "Hints": "hint",
    "Notes": "note",
    "Skills": "skill",
    "Mistakes": "mistake",
    "Solutions": "solution",
}
_SCAFFOLDS = "Scaffolds"
_HOW = (
    "> Edit a copy, and name it in `harness.experience_file`. Each item is an entry, and a third-level heading limits\n"
    "> those below it to one world. New items need no comment. Put advice of your own under Notes."
)
_COUNTS = ("hits", "misses", "updated", "uses", "wins")
_HEADING = re.compile(r"(#{1,3})(?:[ \t]+(.*))?")
_ITEM = re.compile(r"(?:[-*+]|\d+[.)])(?:[ \t]+(.*))?")
_COMMENT = re.compile(r"(.*?)<!--\s*(\{.*\})\s*-->")
_HINT = re.compile(r"(?:[Tt]he )?(.+?) is (?:often )?(?:at|in|on) (?:the )?([^,]+?)\.?")
_UNSAFE = re.compile(
    r"[^\S \n]|[\x00-\x09\x0b-\x1f\x7f-\x9f\ufeff]|^[ \n]|[ \n]$|\n(?=\n|\Z)"  # What reading would lose.
    r"|^[-+*=#>|:\[]|^\d(?=\d*[.)](?: |$))|(?<= )#(?=#*$)"  # What would start a block, or end a heading.
    r"|<(?!=? )|&(?=#?\w+;)|(?<=!)\[|\](?=[(:])"  # HTML, images and links.
    r"|`|\\(?![^\W_])|(?<! )\*|\*(?! )|(?<![^\W_])_|_(?![^\W_])|(?<=\S)~|~(?=~)",  # Code, escapes and emphasis.
    re.MULTILINE,
)
_STEP = re.compile(r"(?<=\n)&#62; (?=[A-Za-z])")
_ENTRY = TypeAdapter(Entry)


def write(entries: Sequence[Entry], generation: int, scaffolds: Mapping[str, BestScaffold]) -> str:
    blocks = [f"# Experience{_comment({'format': FORMAT, 'generation': generation})}", _HOW]
    for title, kind in _KINDS.items():
        blocks.append(f"## {title}")
        own = sorted((entry for entry in entries if entry.kind == kind), key=lambda entry: entry.scope)
        for scope, group in groupby(own, lambda entry: entry.scope):
            blocks += [_heading(scope)] if scope else []
            blocks.append("\n".join(map(_item, group)))
    blocks.append(f"## {_SCAFFOLDS}")
    for name, kept in scaffolds.items():
        blocks.append(_heading(name) + _comment({"lead": kept.lead}))
        blocks += ["\n".join(f"- {escaped(line)}" for line in kept.scaffold.text.split("\n"))] if kept.scaffold else []
    return "\n\n".join(blocks) + "\n"


def _heading(name: str) -> str:
    return "### " + escaped(name).replace("\n", "&#10;")


def _item(entry: Entry) -> str:
    named = {"subject": entry.subject} if entry.kind not in ("hint", "note") else {}
    text = escaped(entry.line)
    first, *rest = (_STEP.sub("> ", text) if entry.kind == "solution" else text).split("\n")
    counts = {name: value for name in _COUNTS if (value := getattr(entry, name)) != getattr(Entry, name)}
    return "\n  ".join([f"- {first}{_comment(named | counts)}", *rest])


def _comment(values: dict[str, Any]) -> str:
    return " <!-- {} -->".format(json.dumps(values).replace(">", "\\u003e").replace("<", "\\u003c")) if values else ""


def escaped(text: str) -> str:
    """Text that Markdown shows as it is. Only what could be read as markup is written as a character's number."""
    return _UNSAFE.sub(lambda match: f"&#{ord(match[0])};", text)


def unescaped(text: str) -> str:
    return re.sub(r"&#(\d{1,5});", lambda match: chr(int(match[1])), text)


@dataclass
class _Block:
    line: int
    level: int
    """That of a heading, or 0 for an item."""
    text: str
    values: dict[str, Any] = field(default_factory=dict)


def read(text: str, path: Path) -> tuple[list[Entry], int, dict[str, BestScaffold]]:
    reader = _Reader(path)
    for block in _blocks(text, path):
        try:
            reader.take(block)
        except ValueError as error:
            problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise InputError(f"{path}, line {block.line}: {str(problem).rstrip('.?')}.") from None
    if not reader.section:
        raise InputError(f"{path} is not an experience file: it has no heading such as '## Notes'.")
    return sorted(reader.entries, key=lambda entry: entry.key), reader.generation, reader.scaffolds


def _blocks(text: str, path: Path) -> Iterator[_Block]:
    """An indented line goes on with the item above it."""
    block = None
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.startswith(">"):
            continue
        values = {}
        if commented := _COMMENT.fullmatch(line.rstrip()):
            try:
                line, values = commented[1], json.loads(commented[2])
            except ValueError:
                raise InputError(f"{path}, line {number}: the comment is damaged. It can be deleted.") from None
        if line[:1] in (" ", "\t") and block and not block.level:
            block.text += "\n" + unescaped(line.strip())
            block.values |= values
            continue
        heading, item = _HEADING.fullmatch(line.strip()), _ITEM.fullmatch(line.strip())
        if not heading and not item:
            raise InputError(f"{path}, line {number}: this is neither a heading nor an item. Start it with '- '.")
        if block:
            yield block
        content = heading[2] if heading else item[1] if item else ""
        block = _Block(number, len(heading[1]) if heading else 0, unescaped(content or ""), values)
    if block:
        yield block


class _Reader:
    def __init__(self, path: Path) -> None:
        self.entries: list[Entry] = []
        self.generation = 0
        self.scaffolds: dict[str, BestScaffold] = {}
        self.section = ""
        self._path = path
        self._scope: str | None = None
        self._lines: dict[Key, int] = {}

    def take(self, block: _Block) -> None:
        if block.level == 1:
            values = check_format({"format": FORMAT} | block.values, FORMAT, self._path)
            self.generation = TypeAdapter(int).validate_python(values.get("generation", 0))
        elif block.level == 2:
            self.section, self._scope = block.text.capitalize(), None
            if self.section not in (*_KINDS, _SCAFFOLDS):
                raise ValueError(f"there is no section '{block.text}'. {suggest(self.section, [*_KINDS, _SCAFFOLDS])}")
        elif not self.section:
            raise ValueError("this needs a heading above it, such as '## Notes'")
        elif block.level:
            self._scope = block.text
            if self.section == _SCAFFOLDS:
                lead = TypeAdapter(float).validate_python(block.values.get("lead", 0))
                self.scaffolds.setdefault(block.text, BestScaffold(None, lead))
        elif self.section == _SCAFFOLDS:
            self._add_to_scaffold(" ".join(block.text.split()))
        else:
            self._add_entry(block)

    def _add_to_scaffold(self, line: str) -> None:
        if self._scope is None:
            raise ValueError("a scaffold needs its kind of task as a heading above it, such as '### wash'")
        kept = self.scaffolds[self._scope]
        before = kept.scaffold.text if kept.scaffold else ""
        self.scaffolds[self._scope] = replace(kept, scaffold=Scaffold.parse(f"{before}\n{line}"))

    def _add_entry(self, block: _Block) -> None:
        kind, scope, text = _KINDS[self.section], (self._scope or "").lower(), block.text
        if kind == "solution" and scope:
            raise ValueError("a solution is shown in any world, so it cannot stand under the heading of one")
        if kind == "note":
            entry = Entry.note(scope, text)
        elif kind != "hint":
            subject = text if kind == "solution" else text.partition(":")[0]
            entry = Entry(kind, scope, block.values.get("subject", subject), text)
        elif hint := _HINT.fullmatch(text):
            entry = Entry(kind, scope, hint[1].lower(), place=hint[2].lower())
        else:
            raise ValueError("a hint has the form 'ITEM is at PLACE'. Put anything else under Notes")
        entry = _ENTRY.validate_python(asdict(entry) | {k: v for k, v in block.values.items() if k in _COUNTS})
        if min(getattr(entry, name) for name in _COUNTS) < 0:
            raise ValueError("a count cannot be negative")
        if (first := self._lines.setdefault(entry.key, block.line)) == block.line:
            self.entries.append(entry)
        elif kind != "note":  # A note's key is its whole text, so a repeat loses nothing.
            raise ValueError(f"this would take the place of line {first}. Join the two, or reword one as a note")
