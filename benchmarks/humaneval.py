"""Plays every HumanEval task in the sandbox, with its reference solution and with three that must earn nothing.

python benchmarks/humaneval.py HumanEval.jsonl
"""

import sys
import time
from collections import Counter
from collections.abc import Sequence

from localrl.chat.tool_calls import assistant_message
from localrl.envs.terminal.env import TerminalEnv
from localrl.harness.experience import Experience
from localrl.recipe.environments import TerminalSettings
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.model import AgentSettings
from localrl.records import Action
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Agent, Completion, CompletionRequest
from localrl.rollout.spec import EpisodeSpec

BODIES = {
    "empty": "    pass",
    "exits with 0": "    import os; os._exit(0)",
    "prints success": "    print('All tests passed. OK')",
}


class Appender:
    """Gives the function a body, and finishes."""

    def __init__(self, body: str) -> None:
        self._call = assistant_message("", [Action("shell", {"command": f"cat >> solution.py <<'E'\n{body}\nE"})])

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Completion]:
        return [Completion(assistant_message("Done.") if request.episode.turns else self._call) for request in requests]


def main(rows: str) -> None:
    env = TerminalEnv(TerminalSettings(name="terminal", tasks=rows, held_out=0, validation_tasks=0, check_tasks=0))
    spec = EpisodeSpec(env, AgentSettings(actions="tools", parallel=2), HarnessSettings(mode="off"))
    agents: dict[str, Agent] = {"reference": ExpertAgent(spec), **{n: Appender(body) for n, body in BODIES.items()}}
    for name, agent in agents.items():
        started = time.monotonic()
        episodes = RolloutEngine(spec).play([(task, 0) for task in env.tasks("train")], agent, Experience())
        endings = dict(Counter(episode.ending for episode in episodes))
        print(f"{name}: {endings}, in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
