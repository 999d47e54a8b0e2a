"""Tools, calls, results and thoughts that are written in a message's text, in Hermes' tags."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from localrl.chat.tool_calls import parse_tagged_xml
from localrl.records import Tool
from localrl.rows.row import unpacked

_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s,]*")
_TAGS = ("<tools>", "<tool_call>", "<tool_response>")


def split_thought(text: str) -> tuple[str, str]:
    if not text.lstrip().startswith("<think>"):
        return "", text
    thought, closed, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    if not closed:
        raise ValueError("its <think> is never closed")
    return thought.strip(), rest.lstrip()


def split_calls(text: str, tools: Sequence[Tool] = ()) -> tuple[str, list[Any]]:
    """A tag that holds no object is prose about tags, and stays."""
    if not re.search(r"<tool_call>(?:\s|\\n)*[{\[]|<tool_call>\s*<function=", text):
        return text, []
    rest, bodies = _blocks(text, "tool_call")
    if re.search(r"<tool_call>\s*[{\[<]", rest):
        raise ValueError("its <tool_call> is never closed")
    if any(body.startswith("<function=") for body in bodies):
        calls = parse_tagged_xml(text, tools)[1]
        if not calls:
            raise ValueError("its <tool_call> is malformed")
        return rest, [vars(call) for call in calls]
    return rest, [call for body in bodies for call in objects_in(body, "its <tool_call>")]


def objects_in(body: str, name: str) -> list[Any]:
    """One object, a list of them, or several in a row."""
    try:
        parts = [unpacked(body, name)]
    except ValueError:
        parts = [unpacked(piece, name) for piece in _pieces(body.strip())]
    return [item for part in parts for item in (part if isinstance(part, list) else [part])]


def _pieces(body: str) -> list[str]:
    """Its JSON values. If it is not JSON, each of its lines may be Python."""
    with suppress(ValueError, RecursionError):
        pieces, start = [], 0
        while start < len(body):
            pieces.append(body[start : (end := _DECODER.raw_decode(body, start)[1])])
            start = gap.end() if (gap := _GAP.match(body, end)) else end
        return pieces
    return [line for line in body.splitlines() if line.strip()]


def split_results(text: str) -> list[str]:
    """Only where the message is nothing else."""
    rest, bodies = _blocks(text, "tool_response") if text.lstrip().startswith("<tool_response>") else (text, [])
    return [] if rest.replace("\\n", "").strip() else bodies


def split_tools(system: str) -> tuple[str, list[Any]]:
    """The schemas in a system prompt, and the prompt less its lesson on the tags, which the model's template gives."""
    bodies = [body for body in _blocks(system, "tools")[1] if body.startswith(("[", "{"))]
    if not bodies:
        return system, []
    rest = re.sub(r"<(tools|tool_call)>(?:\s|\\n)*[\[{].*?</\1>", "\n", system, flags=re.DOTALL)
    sentences = re.split(r"(?<=[.:!?] )|(?<=\n)", rest)
    kept = "".join(sentence for sentence in sentences if not any(tag in sentence for tag in _TAGS))
    return kept.strip(), [tool for body in bodies for tool in objects_in(body, "its <tools>")]


def _blocks(text: str, tag: str) -> tuple[str, list[str]]:
    """The text outside the blocks, and their bodies. Open tags would make a regular expression quadratic."""
    *closed, last = text.split(f"</{tag}>")
    outside, bodies = [], []
    for piece in closed:
        before, opened, body = piece.rpartition(f"<{tag}>")
        outside.append(before if opened else f"{piece}</{tag}>")
        bodies += [body.strip().removeprefix("\\n").removesuffix("\\n").strip()] if opened else []
    return "".join([*outside, last]).strip(), bodies
