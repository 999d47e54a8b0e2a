"""The run's JSON Lines files: metrics and episodes."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from localrl.files import check_format, write_text
from localrl.records import Episode

FORMAT = 1
Mirror = Callable[[str, int, dict[str, Any]], None]
"""Is given each stage, step and figures, once they are on disk."""


class MetricsLog:
    """One stage's rows in `metrics.jsonl`. Opening it drops those after `resumed_at`, which are about to rerun."""

    def __init__(self, path: Path, stage: str, resumed_at: int, mirror: Mirror | None = None) -> None:
        self._mirror = mirror
        self._path = path
        self._stage = stage
        kept = [row for row in read_metrics(path) if row["stage"] != stage or row["step"] <= resumed_at]
        write_text(path, "".join(f"{json.dumps(row)}\n" for row in kept))
        self.rows = [row for row in kept if row["stage"] == stage]

    def append(self, step: int, values: dict[str, Any]) -> None:
        self.rows.append({"format": FORMAT, "stage": self._stage, "step": step, **values})
        with self._path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(self.rows[-1]) + "\n")
            stream.flush()
            os.fsync(stream.fileno())
        if self._mirror:
            self._mirror(self._stage, step, values)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    if not path.is_file():
        return []
    *whole, _torn_by_a_kill = path.read_text(encoding="utf-8").split("\n")
    return [check_format(json.loads(line), FORMAT, path) for line in whole]


def write_episodes(path: Path, episodes: Iterable[Episode]) -> None:
    write_text(path, "".join(json.dumps({"format": FORMAT, **asdict(episode)}) + "\n" for episode in episodes))


def read_episodes(path: Path) -> list[Episode]:
    reader = TypeAdapter(Episode)
    with path.open(encoding="utf-8") as stream:
        return [reader.validate_python(check_format(json.loads(line), FORMAT, path)) for line in stream]
