"""The terminal's four tools, each run as a command in the sandbox, and the parser of their results."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from localrl.envs.protocol import ParsedObservation, StepResult
from localrl.envs.terminal.monitor import trespass
from localrl.envs.terminal.sandbox import CommandResult, Sandbox
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action, Tool, clipped

_MOST_NAMES = 30
_PYTHON = ("python", "-I", "-S", "-W", "ignore", "-c")
_PARSE = "import sys\ntry: {}\nexcept Exception as error: sys.exit(f'{{type(error).__name__}}: {{error}}')"
_SYNTAX = {
    ".py": (*_PYTHON, _PARSE.format("compile(sys.stdin.buffer.read(), 'the file', 'exec')")),
    ".json": (*_PYTHON, _PARSE.format("import json; json.load(sys.stdin.buffer)")),
    ".toml": (*_PYTHON, _PARSE.format("import tomllib; tomllib.load(sys.stdin.buffer)")),
    ".sh": ("bash", "-n"),
}
_WRITE = ("sh", "-c", 'mkdir -p -- "$(dirname -- "$1")" && cat >"$1"', "edit")


def _tool(name: str, description: str, required: Sequence[str], **parameters: tuple[str, str]) -> Tool:
    properties = {key: {"type": kind, "description": text} for key, (kind, text) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


_PATH = ("string", "The file.")
TOOLS = (
    _tool("shell", "Run a command in a new bash, with no network.", ["command"], command=("string", "The command.")),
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
        check = _SYNTAX.get(PurePosixPath(path).suffix)
        if check and not (checked := self._run(check, content)).ok and (not old or self._run(check, before).ok):
            raise _Refused(f"The edit breaks the syntax, and is reverted. {checked.text.strip()}")
        if not (result := self._run([*_WRITE, path], content)).ok:
            raise _Refused(result.text.strip() or f"{path} cannot be written.")
        return _changes(result) or "[written]"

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
