"""The settings that name files and folders."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localrl.errors import InputError

_FILES = ("env.file", "sft.data", "harness.experience_file", "grpo.rewards.*.file", "export.to")
_FOLDERS = ("model.name", "model.adapter", "env.data", "export.converter")


@dataclass
class PathSetting:
    key: str
    is_file: bool
    holder: Any
    slot: str | int

    @property
    def value(self) -> str:
        return str(self.holder[self.slot])

    def set(self, value: str) -> None:
        self.holder[self.slot] = value


def path_settings(raw: dict[str, Any]) -> Iterator[PathSetting]:
    """The path settings in a recipe that may not have been validated. `model.name` may also be a hub name."""
    for pattern in (*_FILES, *_FOLDERS):
        for key, holder, slot in _walk(raw, pattern.split("."), ""):
            if pattern != "export.to" or holder[slot].endswith((".yaml", ".yml")):  # Or else it is a preset's name.
                yield PathSetting(key, pattern in _FILES, holder, slot)


def anchor(raw: dict[str, Any], base: Path) -> None:
    """Makes relative paths absolute, from `base`."""
    for setting in path_settings(raw):
        path = base / Path(setting.value).expanduser()
        if setting.key != "model.name" or path.is_dir() or setting.value.startswith((".", "~")):
            setting.set(str(path.resolve()))


def require_existing(raw: dict[str, Any]) -> None:
    for setting in path_settings(raw):
        path = Path(setting.value)
        if path.is_absolute() and not (path.is_file() if setting.is_file else path.is_dir()):
            raise InputError(f"{setting.key}: there is no {'file' if setting.is_file else 'folder'} at {path}.")


def _walk(node: Any, pattern: list[str], prefix: str) -> Iterator[tuple[str, Any, str | int]]:
    if not isinstance(node, dict):
        return
    for name in [name for name in node if pattern[0] in ("*", name)]:
        value, key = node[name], f"{prefix}{name}"
        if pattern[1:]:
            yield from _walk(value, pattern[1:], f"{key}.")
        elif isinstance(value, str) and value:
            yield key, node, name
        elif isinstance(value, list):
            yield from ((key, value, index) for index, item in enumerate(value) if isinstance(item, str))
