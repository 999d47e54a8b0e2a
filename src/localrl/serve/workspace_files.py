"""The forms of a workspace's files. A person may have edited any of them."""

import json
import re
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from localrl.errors import InputError
from localrl.files import check_format, open_text
from localrl.harness.belief import Belief
from localrl.harness.entries import Entry
from localrl.harness.progress import Progress

FORMAT = 1
_STAMP = f'<!-- {{"format": {FORMAT}}} -->'
NOTES_HEADING = f"# Notes {_STAMP}\n\n"
_STAMPED = re.compile(r'# \w+ <!-- \{"format": (\d+)\} -->')
_ITEM = re.compile(r"\s*(?:[-*+]|\d+[.)])\s+(?:\[([ xX])\]\s*)?(.*)")
_SCOPE = re.compile(r"(.*?)\s*<!-- in: (.*?) -->")
_NOW = " <!-- now -->"
_BELIEF = TypeAdapter(Belief)


def read_belief(path: Path) -> Belief:
    try:
        content = json.loads(_text(path).strip() or "{}")
        stamped = {"format": FORMAT} | content if isinstance(content, dict) else content
        fields = check_format(stamped, FORMAT, path)
        if unknown := sorted(fields.keys() - {"format", *asdict(Belief())}):
            raise InputError(f"{path} has the unknown key '{unknown[0]}'. Put what you know under 'facts'.")
        return _BELIEF.validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def belief_text(fields: dict[str, object]) -> str:
    shown = {name: value for name, value in fields.items() if value or name == "facts"}
    return json.dumps({"format": FORMAT} | shown, indent=2, ensure_ascii=False) + "\n"


def read_progress(path: Path) -> Progress:
    """Items are subgoals. Any other line is a remark, which is kept and shown."""
    progress = Progress()
    for line in _lines(path):
        item = _ITEM.fullmatch(line)
        if not item:
            progress.remarks += [line.strip()] if line.strip() else []
        elif (item[1] or " ") != " ":
            progress.done.append(item[2].removesuffix(_NOW))
        elif item[2].endswith(_NOW) and not progress.current:
            progress.current = item[2].removesuffix(_NOW)
        else:
            progress.planned.append(item[2].removesuffix(_NOW))
    return progress


def progress_text(progress: Progress) -> str:
    items = [f"- [x] {_one_line(goal)}" for goal in progress.done]
    items += [f"- [ ] {_one_line(progress.current)}{_NOW}"] if progress.current else []
    items += [f"- [ ] {_one_line(goal)}" for goal in progress.planned]
    return "\n\n".join(filter(None, [f"# Progress {_STAMP}", *progress.remarks, "\n".join(items)])) + "\n"


def read_notes(path: Path) -> list[Entry]:
    """Each item or paragraph is one."""
    notes: list[str] = []
    goes_on = False
    for line in _lines(path):
        item, is_text = _ITEM.fullmatch(line), bool(line.strip()) and not line.startswith("#")
        if is_text and goes_on and not item:
            notes[-1] += f" {line.strip()}"
        elif is_text:
            notes.append(item[2] if item else line.strip())
        goes_on = is_text
    scoped = ((_SCOPE.fullmatch(note), note) for note in notes if note)
    return [Entry.note(match[2], match[1]) if match else Entry.note("", note) for match, note in scoped]


def note_line(scope: str, text: str) -> str:
    return f"- {_one_line(text)}" + (f" <!-- in: {_one_line(scope)} -->" if scope else "") + "\n"


def _one_line(text: str) -> str:
    return " ".join(text.replace("<!--", "<! --").split())


def _lines(path: Path) -> list[str]:
    lines = [line.rstrip() for line in _text(path).split("\n")]
    if stamp := _STAMPED.fullmatch(lines[0]):
        check_format({"format": int(stamp[1])}, FORMAT, path)
    return lines[1:] if stamp else lines


def _text(path: Path) -> str:
    with open_text(path) as stream:
        return stream.read()
