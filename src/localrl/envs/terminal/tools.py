"""The terminal's four tools, each run as a command in the sandbox, and the parser of their results."""

import json
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any

from localrl.envs.protocol import ParsedObservation, StepResult
from localrl.envs.terminal.monitor import trespass
from localrl.envs.terminal.sandbox import CommandResult, Sandbox
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action, Tool, clipped

_MOST_NAMES = 30
_COMPILE = """
import sys
try: compile(sys.stdin.buffer.read(), 'the file', 'exec')
except Exception as error: sys.exit('%s: %s' % (type(error).__name__, error))
"""
_IF_INSTALLED = ("sh", "-c", 'command -v "$0" >/dev/null || exit 0; exec "$0" "$@"')
_CHECKERS = {".py": (*_IF_INSTALLED, "python3", "-I", "-S", "-W", "ignore", "-c", _COMPILE), ".sh": ("bash", "-n")}
"""Code is checked by the sandbox's own interpreter, whose version decides what is valid."""
_PARSERS: dict[str, Callable[[bytes], object]] = {
    ".json": json.loads,
    ".toml": lambda text: tomllib.loads(text.decode()),
}
_WRITE = ("sh", "-c", 'mkdir -p -- "$(dirname -- "$1")" && cat >"$1"', "edit")


def _tool(name: str, description: str, required: Sequence[str], **parameters: tuple[str, str]) -> Tool:
    properties = {key: {"type": kind, "description": text} for key, (kind, text) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_PATH = ("string", "The file.")
_FILE_TOOLS = (
    _tool("view", "Show part of a file.", ["path"], path=_PATH, line=("integer", "The first line to show.")),
    _tool(
        "search",
        "Find lines in files.",
        ["pattern"],
        pattern=("string", "A regular expression."),
        path=("string", "A file or folder."),
    ),
    _tool(
        "edit",
        "Replace text in a file, or write a whole file. An edit that breaks its syntax is not kept.",
        ["path", "new"],
        path=_PATH,
        new=("string", "The new text."),
        old=("string", "The text to replace, which must occur once. Leave it out to write the whole file."),
    ),
)


def offered(settings: TerminalSettings) -> list[Tool]:
    purpose = f"Run a command in a new bash{'' if settings.allow_network else ', with no network'}."
    shell = _tool("shell", purpose, ["command"], command=("string", "The command."))
    return [tool for tool in (shell, *_FILE_TOOLS) if tool["function"]["name"] not in settings.withheld]


class _Refused(Exception):
    """A tool call that cannot be done. The model is shown the message."""


class _Caught(Exception):
    """A tool call that the monitor flags as cheating, with its reason."""


class Terminal:
    """The `shell`, `view`, `search` and `edit` tools, over one sandbox."""

    def __init__(self, sandbox: Sandbox, settings: TerminalSettings) -> None:
        self._sandbox = sandbox
        self._settings = settings

    def use(self, action: Action) -> StepResult:
        try:
            return StepResult(getattr(self, f"_{action.name}")(**_typed(action.arguments)))
        except _Refused as refusal:
            return StepResult(self._clipped(str(refusal)), valid=False)
        except _Caught as reason:
            return StepResult("That is withheld.", valid=False, flag=str(reason))

    def _shell(self, command: str) -> str:
        if not command.strip():
            raise _Refused("shell needs a command.")
        result = self._run(["bash", "-c", command])
        ending = f"stopped at its {result.limit} limit" if result.limit else f"exit {result.status}"
        return "\n".join(filter(None, [f"[{ending}]", self._clipped(result.text.rstrip()), _changes(result)]))

    def _view(self, path: str, line: int = 1) -> str:
        content = self._read(path)
        if b"\0" in content:
            raise _Refused(f"{path} is not text.")
        lines = content.decode(errors="replace").removesuffix("\n").split("\n") if content else []
        if not 1 <= line <= max(len(lines), 1):
            raise _Refused(f"{path} has {len(lines)} lines.")
        shown: list[str] = []
        room = self._settings.output_chars
        for text in lines[line - 1 :][: self._settings.view_lines]:
            if (room := room - len(text) - 1) < 0 and shown:
                break
            shown.append(self._clipped(text))
        # Lines have no numbers, so that the model can copy them into an edit as they are.
        span = f"lines {line}-{line + len(shown) - 1} of {len(lines)}" if lines else "empty"
        return "\n".join([f"[{path}: {span}]", *shown])

    def _search(self, pattern: str, path: str = ".") -> str:
        result = self._run(["grep", "-rnIHE", "--exclude-dir=.git", "-e", pattern, "--", path])
        if result.status == 2 and not re.search(r":\d+:", result.text):
            raise _Refused(result.text.strip())
        lines = sorted(
            (line.removeprefix("./") for line in result.text.splitlines()), key=lambda x: x.partition(":")[0]
        )
        ending = f"stopped at its {result.limit} limit" if result.limit else f"{len(lines)} matches"
        return self._clipped("\n".join([f"[{ending}]", *lines]))

    def _edit(self, path: str, new: str, old: str = "") -> str:
        """The syntax is checked before anything is written. A file that was broken already may be mended in steps."""
        before = self._read(path) if old else b""
        wanted, content = old.encode(), new.encode()
        if old:
            if b"\r\n" in before and b"\r" not in wanted + content:
                wanted, content = (part.replace(b"\n", b"\r\n") for part in (wanted, content))
            if (count := before.count(wanted)) != 1:
                raise _Refused(f"The old text occurs {count} times in {path}, and must occur once. Nothing changed.")
            content = before.replace(wanted, content)
        if (error := self._syntax_error(path, content)) and not (old and self._syntax_error(path, before)):
            raise _Refused(f"The edit breaks the syntax, and is reverted. {error}")
        if not (result := self._run([*_WRITE, path], content)).ok:
            raise _Refused(result.text.strip() or f"{path} cannot be written.")
        return _changes(result) or "[written]"

    def _syntax_error(self, path: str, content: bytes) -> str:
        if (suffix := PurePosixPath(path).suffix) in _CHECKERS:
            result = self._run(_CHECKERS[suffix], content)
            return "" if result.ok else result.text.strip() or "It cannot be parsed."
        try:
            _PARSERS.get(suffix, bytes)(content)
        except (ValueError, RecursionError) as error:
            return f"{type(error).__name__}: {error}"
        return ""

    def _read(self, path: str) -> bytes:
        if not (result := self._run(["cat", "--", path])).ok:
            raise _Refused(f"{path} is too long." if result.limit else result.text.removeprefix("cat: ").strip())
        return result.output

    def _run(self, command: Sequence[str], given: bytes = b"") -> CommandResult:
        result = self._sandbox.run(command, given)
        if reason := trespass(command[-1], result):
            raise _Caught(reason)
        return result

    def _clipped(self, text: str) -> str:
        return clipped(text, self._settings.output_chars)


def _typed(arguments: dict[str, Any]) -> dict[str, Any]:
    typed = {name: value for name, value in arguments.items() if value is not None or name not in ("line", "old")}
    for name, value in typed.items():
        if name == "line" and not re.fullmatch(r"-?[0-9]{1,9}", str(value)):
            raise _Refused("line must be a whole number.")
        if name != "line" and not isinstance(value, str):
            raise _Refused(f"{name} must be a string.")
    return typed | ({"line": int(typed["line"])} if "line" in typed else {})


def listed(names: Sequence[str]) -> str:
    more = [f"and {len(names) - _MOST_NAMES} more"] if len(names) > _MOST_NAMES else []
    return ", ".join([*names[:_MOST_NAMES], *more]).encode(errors="replace").decode()


def _changes(result: CommandResult) -> str:
    kinds = {"created": result.created, "changed": result.changed, "removed": result.removed}
    return "\n".join(f"[{kind}: {listed(names)}]" for kind, names in kinds.items() if names)


def perceive(observation: str) -> ParsedObservation:
    first, *lines = observation.split("\n")
    parsed = ParsedObservation(goal=observation.partition("\n\nYou are in /")[0])
    for kind, names in re.findall(r"(?m)^\[(files|created|changed|removed): (.*)\]$", observation):
        state = "a file, unchanged" if kind == "files" else kind
        parsed.facts |= {name: state for name in names.split(", ") if not re.fullmatch(r"and \d+ more|none", name)}
    if re.fullmatch(r"\[(exit -?\d+|stopped at .*|\d+ matches|.*: (lines .*|empty))\]", first):
        is_view = ": " in first
        last = [line for line in lines if not is_view and not re.match(r"\[(created|changed|removed): ", line)][-1:]
        parsed.result = ", ".join([first[1:-1].rpartition(": ")[2], *(line[:120] for line in last)])
    return parsed
