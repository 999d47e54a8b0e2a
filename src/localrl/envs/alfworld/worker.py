"""A process that runs ALFWorld games, one JSON request and one JSON reply a line.

The planner under the games is native code with global state, so it is kept away from the trainer. The process ends
when its input closes, and so never outlives a killed run.
"""

import gzip
import json
import os
import sys
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

_GAMES_KEPT = 16
_TEMPLATES_KEPT = 4096


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The planner prints.

    import textworld
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

    spare_repeated_work(Path(sys.argv[1]))
    games: dict[int, Any] = {}
    # Each engine maps its own 32 MB copy of the planner, which closing does not free and unloading can crash.
    spare: list[Any] = []

    def engine_for(path: str) -> Any:
        if not spare:
            return textworld.start(
                path, textworld.EnvInfos(won=True, admissible_commands=True), wrappers=[AlfredDemangler]
            )
        engine = spare.pop()
        engine.load(path)
        return engine

    def answer(request: dict[str, Any]) -> dict[str, Any]:
        if "close" in request:
            spare.append(games.pop(request["game"]))
            return {}
        if "load" in request:
            games[request["game"]] = engine_for(request["load"])
            state = games[request["game"]].reset()
        else:
            state, _, _ = games[request["game"]].step(request["command"])
        return {"text": state.feedback, "won": bool(state["won"]), "admissible": state["admissible_commands"]}

    for line in sys.stdin:
        try:
            reply: dict[str, Any] = {"result": answer(json.loads(line))}
        except Exception as error:  # One broken game must not take the others with it.
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


def spare_repeated_work(translations: Path) -> None:
    """Caches what TextWorld repeats, which changes no game's text. The workers share the folder `translations`."""
    import fast_downward
    from textworld.envs.pddl import textgen
    from textworld.envs.pddl.textgen.parser import CSGParser
    from textworld.logic.parser import GameLogicParser

    # Nearly all of loading a game is translating it for the planner. TextWorld does that four times: at loading and at
    # resetting, each once more for a search that is never asked for.
    translate = lru_cache(_GAMES_KEPT)(_translate)
    fast_downward.pddl2sas = lambda domain, problem, **options: translate(domain, problem, translations)
    # Each step words every admissible command, parsing its template anew and deeply copying names that never change.
    for parser in (CSGParser, GameLogicParser):
        parser.parse = lru_cache(_TEMPLATES_KEPT)(parser.parse)
    textgen.copy_context = lambda context: context | {name: dict(context[name]) for name in ("variables", "mapping")}


def _translate(domain: str, problem: str, folder: Path) -> Any:
    """The parsed game and its translation. Where any worker has made the second, it is only parsed."""
    from fast_downward.interface import pddl2sas

    saved = folder / sha256((domain + problem).encode()).hexdigest()
    if saved.is_file():
        text = gzip.decompress(saved.read_bytes()).decode()
        sys.argv = ["translate.py", "domain", "task"]  # Importing the translator reads them.
        known = SimpleNamespace(output=lambda stream: stream.write(text))
        with patch("fast_downward.translate.translate.pddl_to_sas", lambda task: known):
            return pddl2sas(domain, problem)
    task, text = pddl2sas(domain, problem)
    with suppress(OSError):  # A full disk only costs the shortcut.
        (partial := saved.with_suffix(f".{os.getpid()}")).write_bytes(gzip.compress(text.encode(), compresslevel=3))
        partial.replace(saved)
    return task, text


if __name__ == "__main__":
    main()
