"""Reads and writes a workspace's files. A person may have edited any of them."""

import json
import re
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from localrl.errors import InputError
from localrl.files import check_format, fingerprint, read_text
from localrl.harness.belief import Belief
from localrl.harness.entries import Entry
from localrl.harness.markdown import escaped, unescaped
from localrl.harness.words import gist
from localrl.harness.workspace import Progress
from localrl.recipe.section import first_problem

FORMAT = 1
_BELIEF_FORMAT = 2
_TAKEN = "goal_taken"
"""The fingerprint of a goal that was taken from a message. Any other goal is a person's."""
_STAMP = f'<!-- {{"format": {FORMAT}}} -->'
NOTES_HEADING = f"# Notes {_STAMP}\n\n"
_STAMPED = re.compile(r'# \w+ <!-- \{"format": (\d+)\} -->')
_HEADING = re.compile(r"#{1,6}(?:\s|$)")
_ITEM = re.compile(r"\s*(?:[-*+]|\d+[.)])\s+(.*)")
_SCOPE = re.compile(r"(.*?)\s*<!-- in: (.*?) -->")
_NOW = " <!-- now -->"
_TASK = re.compile(rf"(?P<bullet>\s*(?:[-*+]|\d+[.)])\s+)\[(?P<mark>[ xX])\] +(?P<goal>.*?)(?P<now>{_NOW})?")
_BELIEF = TypeAdapter(Belief)


def read_belief(path: Path) -> tuple[Belief, bool]:
    """Also says whether a person wrote its goal."""
    try:
        content = json.loads(read_text(path).strip() or "{}")
        stamped = {"format": FORMAT} | content if isinstance(content, dict) else content
        fields = check_format(stamped, _BELIEF_FORMAT, path)
        if unknown := sorted(fields.keys() - {"format", _TAKEN, *asdict(Belief())}):
            raise InputError(f"{path} has the unknown key '{unknown[0]}'. Put what you know under 'facts'.")
        belief = _BELIEF.validate_python(fields)
        return belief, bool(belief.goal) and fields.get(_TAKEN) != fingerprint(belief.goal)
    except ValidationError as error:
        raise InputError(f"{path}: {': '.join(first_problem(error))}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def belief_text(belief: Belief, has_own_goal: bool) -> str:
    shown = {name: value for name, value in asdict(belief).items() if value or name == "facts"}
    shown |= {_TAKEN: fingerprint(belief.goal)} if belief.goal and not has_own_goal else {}
    return json.dumps({"format": _BELIEF_FORMAT} | shown, indent=2, ensure_ascii=False) + "\n"


def read_progress(path: Path) -> Progress:
    """Items with a box are subgoals. Any other line is a remark, which is shown as it is."""
    progress = Progress()
    for line in _lines(path):
        task = _TASK.fullmatch(line)
        if not task:
            progress.remarks += [line.strip()] if line.strip() else []
        elif task["mark"] != " ":
            progress.done.append(unescaped(task["goal"]))
        elif task["now"] and not progress.current:
            progress.current = unescaped(task["goal"])
        else:
            progress.planned.append(unescaped(task["goal"]))
    return progress


def progress_text(progress: Progress, path: Path) -> str:
    """The subgoals that the file has are marked where they stand, and new ones follow."""
    marked = [*((goal, "x", "") for goal in progress.done), *([(progress.current, " ", _NOW)] * bool(progress.current))]
    marked += [(goal, " ", "") for goal in progress.planned]
    lines = []
    for line in _lines(path) if path.is_file() else ["", *progress.remarks]:
        task = _TASK.fullmatch(line)
        own = next((one for one in marked if task and gist(one[0]) == gist(unescaped(task["goal"]))), None)
        if task and own:
            marked.remove(own)
            lines.append(f"{task['bullet']}[{own[1]}] {task['goal']}{own[2]}")
        else:
            lines.append(line.removesuffix(_NOW))
    new = [f"- [{mark}] {_one_line(goal)}{now}" for goal, mark, now in marked]
    return "\n".join(["\n".join([f"# Progress {_STAMP}", *lines]).rstrip(), *new]) + "\n"


def read_notes(path: Path) -> list[Entry]:
    """Each item or paragraph is one."""
    notes: list[str] = []
    goes_on = False
    for line in _lines(path):
        item, is_text = _ITEM.fullmatch(line), bool(line.strip()) and not _HEADING.match(line)
        if is_text and goes_on and not item:
            notes[-1] += f" {line.strip()}"
        elif is_text:
            notes.append(item[1] if item else line.strip())
        goes_on = is_text
    scoped = ((_SCOPE.fullmatch(note), note) for note in notes if note)
    parts = ((match[2], match[1]) if match else ("", note) for match, note in scoped)
    return [Entry.note(unescaped(scope), unescaped(text)) for scope, text in parts]


def note_line(scope: str, text: str) -> str:
    return f"- {_one_line(text)}" + (f" <!-- in: {_one_line(scope)} -->" if scope else "") + "\n"


def _one_line(text: str) -> str:
    return escaped(" ".join(text.split()))


def _lines(path: Path) -> list[str]:
    lines = [line.rstrip() for line in read_text(path).split("\n")]
    if stamp := _STAMPED.fullmatch(lines[0]):
        check_format({"format": int(stamp[1])}, FORMAT, path)
    return lines[1:] if stamp else lines
