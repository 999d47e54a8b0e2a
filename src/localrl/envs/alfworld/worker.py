"""A process that runs ALFWorld games, one JSON request and one JSON reply a line.

The planner under the games is native code with global state, so it is kept away from the trainer. The process ends
when its input closes, and so never outlives a killed run.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from localrl.envs.alfworld.shortcuts import spare_repeated_work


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


if __name__ == "__main__":
    main()
