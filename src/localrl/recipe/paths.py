"""The settings that name files and folders."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.files import read_json
from localrl.recipe.schema import Recipe
from localrl.recipe.section import PathTo, all_settings, mark_of

RELATIVE_PATHS, FORMAT = "relative-paths.json", 1
_PATHS = {key: mark for key, field in all_settings(Recipe) if (mark := mark_of(field, PathTo))}
_ENDINGS: dict[str | None, tuple[str, ...]] = {
    "preset name": (".yaml", ".yml"),
    "template name": (".jinja", ".jinja2", ".j2", ".txt"),
    "other word": (".py", ".sh", ".js", ".mjs", ".ts", ".yaml", ".yml"),
}
"""Where a setting can hold other things, the endings that make it a path. A command's outputs must not count."""
_HUB_DATA = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gz)(:[\w.-]+){0,2}")
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|traj|[ct]sv|parquet|txt|gguf)$", re.IGNORECASE)


@dataclass
class PathSetting:
    """One path in a recipe's raw mapping, which `set` replaces in place."""

    key: str
    mark: PathTo
    holder: Any
    slot: str | int

    @property
    def value(self) -> str:
        return str(self.holder[self.slot])

    @property
    def is_content(self) -> bool:
        """Whether it names something on this disk whose content is part of the recipe."""
        return self.mark.kind != "folder" and Path(self.value).is_absolute()

    def set(self, value: str) -> None:
        self.holder[self.slot] = value


def is_hub_data(name: str) -> bool:
    """Whether it has the form of a Hub dataset's name. What is on the disk comes first."""
    return bool(_HUB_DATA.fullmatch(name)) and not _FILE_ENDING.search(name)


def path_settings(raw: dict[str, Any]) -> Iterator[PathSetting]:
    """The path settings in a recipe that may not have been validated. A model or data may also be a hub name."""
    for pattern, mark in _PATHS.items():
        for key, holder, slot in _walk(raw, pattern.split("."), ""):
            if holder[slot].endswith(_ENDINGS.get(mark.may_be, "")):
                yield PathSetting(key, mark, holder, slot)


def anchor(raw: dict[str, Any], base: Path) -> None:
    """Makes relative paths absolute, from `base`."""
    moved = moved_paths(base)
    for setting in path_settings(raw):
        path = base / Path(moved.get(setting.value, setting.value)).expanduser()
        if setting.mark.may_be == "other word":
            elsewhere = not os.path.isfile(path)  # noqa: PTH113  A word may be too long for a name.
        elif "://" in setting.value:
            elsewhere = setting.mark.may_be == "address"
        elif setting.mark.may_be == "model name":
            elsewhere = not path.is_dir() and not setting.value.startswith((".", "~"))
        else:
            elsewhere = setting.mark.kind == "file or folder" and is_hub_data(setting.value) and not path.exists()
        if not elsewhere:
            setting.set(str(path.resolve()))


def relative_paths(raw: dict[str, Any], run: Path) -> dict[str, str]:
    """For each absolute path in a recipe, the way to it from a run's folder."""
    paths = (setting.value for setting in path_settings(raw) if Path(setting.value).is_absolute())
    return {path: os.path.relpath(path, run.resolve()) for path in paths}


def moved_paths(run: Path) -> dict[str, str]:
    """Where a run's files are now, if they were moved along with it. Those still in their place are not named."""
    if not (record := run / RELATIVE_PATHS).is_file():
        return {}
    places = {old: (run.resolve() / way).resolve() for old, way in read_json(record, FORMAT)["paths"].items()}
    return {old: str(place) for old, place in places.items() if place.exists() and not Path(old).exists()}


def require_existing(raw: dict[str, Any]) -> None:
    for setting in path_settings(raw):
        path, kind = Path(setting.value), setting.mark.kind
        found = (path.is_file() and kind != "folder") or (path.is_dir() and kind != "file")
        if path.is_absolute() and not found:
            raise InputError(f"{setting.key}: there is no {kind} at {path}.")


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
