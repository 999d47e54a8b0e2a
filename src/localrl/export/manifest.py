"""`check.json`: every build in an export folder, those that the last export withheld, and the files written."""

import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from localrl import console
from localrl.chat import tool_calls
from localrl.chat.format import ChatFormat
from localrl.chat.response_templates import TemplateParser
from localrl.chat.thought_tags import GEMMA, MISTRAL, THINK, ThoughtTags
from localrl.errors import InputError
from localrl.export.presets import Preset
from localrl.files import digest, fingerprint, publish, read_json, set_aside, write_json

FORMAT = 1
NAME = "check.json"
BuildEntry = dict[str, Any]
_VLLM_TOOL_PARSERS: dict[tool_calls.Parser | None, str] = {
    tool_calls.parse_tagged_json: "hermes",
    tool_calls.parse_tagged_xml: "qwen3_coder",
    tool_calls.parse_bare_json: "llama3_json",
}
_VLLM_REASONING_PARSERS: dict[ThoughtTags | None, str] = {THINK: "qwen3", MISTRAL: "mistral", GEMMA: "gemma4"}


class Manifest:
    """The record of an export folder: its builds, and a digest of each file that localrl wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        content = read_json(folder / NAME, FORMAT) if (folder / NAME).is_file() else {}
        listed = content.get("builds", [])
        self._files: dict[str, str] = content.get("files", {})
        """The digest of each file of a build or of the harness, as it was written."""
        self.builds: list[BuildEntry] = [
            entry for entry in listed if entry["path"] and (folder / entry["path"]).exists()
        ]

    def at(self, place: Path) -> BuildEntry | None:
        return next((entry for entry in self.builds if entry["path"] == place.as_posix()), None)

    def is_untouched(self, entry: BuildEntry) -> bool:
        return bool(entry["stamp"] == stamp(self.folder / entry["path"]))

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def written(self, path: Path) -> dict[str, str]:
        """By name, the digests of the files that localrl wrote at or under `path`."""
        place = self.name_of(path)
        return {
            name: written
            for name, written in self._files.items()
            if Path(name).is_relative_to(place) and ".." not in Path(name).parts
        }

    def is_as_written(self, path: Path) -> bool:
        """Files may have been added to it."""
        files = {self.folder / name: written for name, written in self.written(path).items()}
        return bool(files) and all(file.is_file() and digest(file) == written for file, written in files.items())

    def place(self, new: Path, path: Path, keeps_edits: bool = False) -> None:
        """Moves the build `new` to `path`, and keeps whatever a person has added or edited there.

        Edited files go to the top of the export folder. With `keeps_edits`, they stay unless their content is new.
        """
        made = {self.name_of(path / file.relative_to(new)): digest(file) for file in files_of(new)}
        written = self.written(path)

        def carry_over(old: Path, twin: Path) -> None:
            name = self.name_of(old)
            if old.is_dir() and not old.is_symlink() and not twin.is_file():
                twin.mkdir(exist_ok=True)
                for item in sorted(old.iterdir()):
                    carry_over(item, twin / item.name)
            elif not twin.exists() and name not in written:
                _link(old, twin)
            elif old.is_file() and not old.is_symlink() and digest(old) in (written.get(name), made.get(name)):
                return
            elif keeps_edits and old.is_file() and name in made and made[name] == written.get(name):
                twin.unlink()
                _link(old, twin)
            else:
                console.warn(f"{old} may have been edited. That one is now {set_aside(old, self.folder)}.")

        if os.path.lexists(path):
            carry_over(path, new)
        path.parent.mkdir(exist_ok=True)
        publish(new, path)
        kept = {name: old for name, old in self._files.items() if name not in written}
        self._files = dict(sorted((kept | made).items()))
        self.save()

    def adopt_files(self) -> None:
        """Release 0.1 listed no files. Those of a build that it left, and nobody has touched, are ours."""
        for entry in self.builds:
            path = self.folder / entry["path"]
            if not self.written(path) and not entry["edited"] and self.is_untouched(entry):
                self._files |= {self.name_of(file): digest(file) for file in files_of(path)}

    def presets(self) -> list[Preset]:
        """Of the builds that are there, with the GGUF build under the Modelfile as the first of its kind."""
        under = {entry["gguf"] for entry in self.builds}
        ordered = sorted(self.builds, key=lambda entry: entry["name"] not in under)
        try:
            return [Preset.model_validate(entry["preset"]) for entry in ordered]
        except ValidationError:
            raise InputError(f"{self.folder / NAME} is damaged. Name the builds with --to.") from None

    def record(self, entry: BuildEntry) -> None:
        """A withheld build has no path, and leaves the entry of the earlier one that it did not replace."""
        self.builds = [old for old in self.builds if not entry["path"] or old["path"] != entry["path"]] + [entry]
        self.save()

    def save(self) -> None:
        write_json(self.folder / NAME, FORMAT, {"builds": self.builds, "files": self._files})


def vllm_parsers(chat: ChatFormat, thinks: bool) -> dict[str, Any]:
    """For a build's entry. vLLM reads no calls and no thoughts unless it is told their form."""
    calls = chat.parser.family if isinstance(chat.parser, TemplateParser) else _VLLM_TOOL_PARSERS.get(chat.parser)
    thoughts = "deepseek_r1" if chat.always_thinks else _VLLM_REASONING_PARSERS.get(chat.thought_tags)
    return {"tool_call_parser": calls, "reasoning_parser": thoughts if thinks or chat.always_thinks else None}


def runtime_command(build: BuildEntry, path: str, max_length: int) -> str:
    """The command that runs a build, for the model card and the report."""
    if build["format"] == "ollama":
        return shlex.join(["ollama", "create", "my-agent", "--file", f"{path}/Modelfile"])
    if build["format"] == "gguf":
        return shlex.join(["llama-server", "--model", path, "--ctx-size", str(max_length)])
    words = ["vllm", "serve", path, "--max-model-len", str(max_length)]
    if parser := build.get("tool_call_parser"):
        words += ["--enable-auto-tool-choice", "--tool-call-parser", str(parser)]
    if parser := build.get("reasoning_parser"):
        words += ["--reasoning-parser", str(parser)]
    return shlex.join(words)


def stamp(path: Path) -> str:
    return fingerprint([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files_of(path)])


def files_of(path: Path) -> list[Path]:
    return sorted(file for file in (path, *path.rglob("*")) if file.is_file())


def _link(old: Path, twin: Path) -> None:
    """Not a move, as the new folder is thrown away if the export is killed."""
    try:
        os.link(old, twin, follow_symlinks=False)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(old, twin, follow_symlinks=False)
