"""`check.json`: every build in an export folder, and those that the last export withheld."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from localrl.export.check.findings import Findings
from localrl.export.subject import fingerprint
from localrl.files import read_json, write_json

FORMAT = 1
NAME = "check.json"
Entry = dict[str, Any]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        listed = read_json(folder / NAME, FORMAT).get("builds", []) if (folder / NAME).is_file() else []
        self.builds: list[Entry] = [entry for entry in listed if entry["path"] and (folder / entry["path"]).exists()]

    def current(self, name: str, made_from: str) -> Entry | None:
        """The build, if it has passed, was made in the same way, and has not been touched since."""
        for entry in self.builds:
            same = (entry["name"], entry["made_from"]) == (name, made_from) and entry["ok"] is True
            if same and entry["stamp"] == stamp(self._folder / entry["path"]):
                return entry
        return None

    def record(self, entry: Entry) -> None:
        """A withheld build has no path, and leaves the entry of the earlier one that it did not replace."""
        self.builds = [old for old in self.builds if not entry["path"] or old["path"] != entry["path"]] + [entry]
        self.save()

    def save(self) -> None:
        write_json(self._folder / NAME, FORMAT, {"builds": self.builds})


def describe(findings: Findings, path: Path, kl_base: float) -> Entry:
    figures = asdict(findings.fidelity) if findings.fidelity else dict.fromkeys(("kl", "top1", "stopping"))
    verdict = {"ok": findings.ok, "runtime": findings.runtime, "problems": findings.problems, "notes": findings.notes}
    size = sum(file.stat().st_size for file in files_in(path))
    return {"bytes": size, **figures, "kl_base": kl_base, **verdict, "play": findings.play, "stamp": stamp(path)}


def stamp(path: Path) -> str:
    return fingerprint([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files_in(path)])


def files_in(path: Path) -> list[Path]:
    return sorted(file for file in (path, *path.rglob("*")) if file.is_file())
