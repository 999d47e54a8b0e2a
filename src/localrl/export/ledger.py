"""`check.json`: every build in an export folder, and those that the last export withheld."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from localrl.errors import InputError
from localrl.export.presets import Preset
from localrl.files import fingerprint, read_json, write_json

FORMAT = 1
NAME = "check.json"
Entry = dict[str, Any]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        listed = read_json(folder / NAME, FORMAT).get("builds", []) if (folder / NAME).is_file() else []
        self.builds: list[Entry] = [entry for entry in listed if entry["path"] and (folder / entry["path"]).exists()]

    def at(self, place: Path) -> Entry | None:
        return next((entry for entry in self.builds if entry["path"] == place.as_posix()), None)

    def is_untouched(self, entry: Entry) -> bool:
        return bool(entry["stamp"] == stamp(self._folder / entry["path"]))

    def presets(self) -> list[Preset]:
        """Of the builds that are there, with the GGUF build under the Modelfile as the first of its kind."""
        under = {entry["gguf"] for entry in self.builds}
        ordered = sorted(self.builds, key=lambda entry: entry["name"] not in under)
        try:
            return [Preset.model_validate(entry["preset"]) for entry in ordered]
        except ValidationError:
            raise InputError(f"{self._folder / NAME} is damaged. Name the builds with --to.") from None

    def record(self, entry: Entry) -> None:
        """A withheld build has no path, and leaves the entry of the earlier one that it did not replace."""
        self.builds = [old for old in self.builds if not entry["path"] or old["path"] != entry["path"]] + [entry]
        self.save()

    def save(self) -> None:
        write_json(self._folder / NAME, FORMAT, {"builds": self.builds})


def stamp(path: Path) -> str:
    return fingerprint([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files_of(path)])


def files_of(path: Path) -> list[Path]:
    return sorted(file for file in (path, *path.rglob("*")) if file.is_file())
