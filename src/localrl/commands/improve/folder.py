"""A round's folder."""

from pathlib import Path
from typing import Any

from localrl import console
from localrl.files import read_json, remove, write_json
from localrl.runs.folder import ROUNDS_FORMAT
from localrl.runs.identity import changed_keys, may_change

_DECIDING = ("improve.significance", "improve.margin")
_GATHERING = (
    *("improve.tasks", "improve.floor", "improve.temperature", "improve.expert"),
    *("serve.pool", "serve.tier", "serve.max_hidden_steps"),
)


class RoundFolder:
    """The paths of one round's files."""

    def __init__(self, path: Path) -> None:
        self.logs, self.gates, self.run = path / "logs", path / "gates", path / "run"
        self.data, self.choice, self.router = path / "data.jsonl", path / "choice.json", path / "router.json"
        self._settings = path / "settings.json"

    def adopt(self, settings: dict[str, Any]) -> None:
        """In a round that has not ended, a changed setting has the steps that depend on it done again."""
        steps = {
            self.logs: _GATHERING,
            self.gates: ("gates.", "improve.logs"),
            self.choice: ("improve.examples",),
            self.run: ("improve.",),
        }
        old = read_json(self._settings, ROUNDS_FORMAT)["settings"] if self._settings.is_file() else settings
        changed = [key for key in changed_keys(old, settings) if not may_change(key) and key not in _DECIDING]
        outdated = [any(key.startswith(prefixes) for key in changed) for prefixes in steps.values()]
        if any(outdated):
            console.say(f"With new values for {', '.join(changed)}, some of this round is done again.")
            for path in reversed(list(steps)[outdated.index(True) :]):
                remove(path)
        write_json(self._settings, ROUNDS_FORMAT, {"settings": settings})
