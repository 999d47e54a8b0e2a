"""The real ALFWorld games, which are fetched on first use and played in worker processes."""

import json
import os
import sys
import tempfile
import threading
import zipfile
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import httpx
from filelock import FileLock

from localrl import console
from localrl.envs.alfworld import text
from localrl.envs.alfworld.expert import expert
from localrl.envs.protocol import EnvFailure, Environment, EnvSession, StepResult, tasks_of
from localrl.envs.worker_process import WorkerProcess
from localrl.errors import InputError, RunError
from localrl.files import publish, remove
from localrl.recipe.environments import AlfworldSettings
from localrl.records import Action, Task

_FOLDERS = {"train": "train", "seen": "valid_seen", "unseen": "valid_unseen"}
_KINDS = {
    "pick_and_place_simple": "put",
    "look_at_obj_in_light": "look",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
    "pick_two_obj_and_place": "two",
}
_GAME = "game.tw-pddl"
GAMES_URL = "https://github.com/alfworld/alfworld/releases/download/0.4.0/json_2.1.2_tw-pddl.zip"
"""Of the archives that `alfworld-download` takes, the one that text games need."""


class _Worker(WorkerProcess):
    def __init__(self, timeout: float, translations: str) -> None:
        command = [sys.executable, "-P", "-m", "localrl.envs.alfworld.worker", translations]
        super().__init__("The ALFWorld worker", command, TemporaryFile())  # noqa: SIM115
        self.games, self._timeout = 0, timeout

    def send(self, **content: Any) -> Any:
        return self.request(content, self._timeout, "env.timeout")


class Alfworld(Environment):
    """The ALFWorld benchmark, whose games are shared among a few worker processes."""

    instructions = text.INSTRUCTIONS
    perceive = staticmethod(text.perceive)
    expert = staticmethod(expert)
    reversible = ("go", "open", "close", "take", "put", "move", "look", "examine", "inventory", "help")

    def __init__(self, settings: AlfworldSettings) -> None:
        if find_spec("alfworld") is None:
            raise InputError(
                "env.name=alfworld needs the alfworld extra. In localrl's folder: pip install '.[alfworld]'"
            )
        data = Path(settings.data or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser().absolute()
        self._root = data if data.name == "json_2.1.1" else data / "json_2.1.1"
        if not self._root.is_dir():
            if settings.data:
                raise InputError(
                    f"env.data: there are no ALFWorld games in {data}. With env.data=null, they are fetched."
                )
            fetch_games(self._root)
        self.max_steps = settings.max_steps
        self._settings = settings
        self._splits: dict[str, list[Task]] = {}
        self._workers: list[_Worker] = []
        self._translations = TemporaryDirectory(prefix="localrl-alfworld-")
        self._numbers = count()
        self._lock = threading.Lock()

    def tasks(self, split: str) -> list[Task]:
        return tasks_of(split, self._games, self._settings.validation_tasks)

    def _games(self, split: str) -> list[Task]:
        if split not in self._splits:
            games = sorted((self._root / _FOLDERS[split]).glob(f"*/*/{_GAME}"))
            tasks = [
                Task(game.parent.relative_to(self._root).as_posix(), _KINDS[kind])
                for game in games
                if (kind := game.parents[1].name.partition("-")[0]) in _KINDS and _playable(game)
            ]
            Random(0).shuffle(tasks)
            self._splits[split] = tasks
        return self._splits[split]

    def start(self, task: Task) -> "_Session":
        with self._lock:
            for dead in [worker for worker in self._workers if not worker.alive]:
                dead.close()
                self._workers.remove(dead)
            if len(self._workers) < self._settings.workers and all(worker.games for worker in self._workers):
                self._workers.append(_Worker(self._settings.timeout, self._translations.name))
            worker = min(self._workers, key=lambda worker: worker.games)
            worker.games += 1
        return _Session(worker, next(self._numbers), self._root / task.id / _GAME, self._settings.admissible_commands)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
        self._translations.cleanup()


def fetch_games(root: Path) -> None:
    """`root` appears whole or not at all."""
    root.parent.mkdir(parents=True, exist_ok=True)
    scratch = root.with_name(".partial-games")
    with FileLock(root.with_name(".lock")), tempfile.TemporaryFile(dir=root.parent) as archive:
        if root.is_dir():  # Another run fetched them meanwhile.
            return
        console.say(f"Fetching ALFWorld's games into {root.parent}.")
        remove(scratch)
        try:
            with httpx.stream("GET", GAMES_URL, follow_redirects=True, timeout=60) as response:
                archive.writelines(response.raise_for_status().iter_bytes())
            with zipfile.ZipFile(archive) as games:
                games.extractall(scratch)
            if not (scratch / root.name).is_dir():
                raise zipfile.BadZipFile(f"it holds no {root.name}")
            publish(scratch / root.name, root)
        except (httpx.HTTPError, zipfile.BadZipFile) as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise RunError(
                f"Cannot fetch {GAMES_URL}: {cause}. Unpack it elsewhere, and set env.data to that folder."
            ) from None
        finally:
            remove(scratch)


def _playable(game: Path) -> bool:
    """ALFWorld's own selection: no sliced items, and a known solution."""
    try:
        return "Sliced" not in game.parents[1].name and bool(json.loads(game.read_bytes()).get("solvable"))
    except ValueError:
        raise InputError(f"{game} is damaged. Fetch the games again.") from None


class _Session(EnvSession):
    def __init__(self, worker: _Worker, number: int, path: Path, list_commands: bool) -> None:
        self._worker = worker
        self._number = number
        self._list_commands = list_commands
        try:
            self._state = worker.send(game=number, load=str(path))
        except EnvFailure:
            self.close()
            raise
        self.opening = self._observation().removeprefix("-= Welcome to TextWorld, ALFRED! =-").strip()

    def step(self, action: Action) -> StepResult:
        command = text.in_game_wording(action.argument, self._state["admissible"])
        if command not in self._state["admissible"]:
            return StepResult(self._observation("Nothing happens."), valid=False)
        self._state = self._worker.send(game=self._number, command=command)
        return StepResult(self._observation(), done=self._state["won"], won=self._state["won"])

    def close(self) -> None:
        self._worker.games -= 1
        with suppress(EnvFailure):
            self._worker.send(game=self._number, close=True)

    def _observation(self, feedback: str = "") -> str:
        listing = f"\nYou can: {', '.join(self._state['admissible'])}." if self._list_commands else ""
        return f"{feedback or self._state['text'].strip()}{listing}"
