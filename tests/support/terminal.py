"""Terminal tasks of the tests' own."""

import shutil

import pytest

from localrl.envs.terminal.env import TerminalEnv
from localrl.harness.experience import Experience
from localrl.recipe.environments import TerminalSettings
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.model import AgentSettings
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.spec import EpisodeSpec
from tests.support.playing import Script, call, play_one

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")

FIX = "sed -i 's/a - b/a + b/' calc.py"
TASK = {
    "instruction.md": "Make add in calc.py add.\n",
    "task.toml": "[verifier]\ntimeout_sec = 6e1\n",
    "environment/calc.py": "def add(a, b):\n    return a - b\n",
    "environment/test_visible.py": "from calc import add\nassert add(1, 1) == 2\n",
    "tests/check.py": "import sys\nsys.path.insert(0, '/app')\nfrom calc import add\nassert add(20, 3) == 23\n",
    "tests/test.sh": "#!/bin/bash\npython /tests/check.py && python test_visible.py\n"
    "echo $((! $?)) > /logs/verifier/reward.txt\n",
    "solution/solve.sh": f"#!/bin/bash\n{FIX}\n",
}


def write_task(folder, changes=(), **options):
    for name, text in (TASK | dict(changes)).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, **{} if name.endswith(".py") else options)
    return folder


def terminal_engine(tasks=None, **settings):
    settings = {"tasks": tasks and str(tasks), "held_out": 0, "check_tasks": 0} | settings
    env = TerminalEnv(TerminalSettings(name="terminal", **settings))
    return RolloutEngine(
        EpisodeSpec(env, AgentSettings(actions="tools", parallel=2, max_invalid=20), HarnessSettings())
    )


def left_out(engine):
    """Why each of its tasks does not work, once all are checked."""
    env = engine.spec.env
    env.usable(task for split in ("train", "validation", "seen") for task in env.tasks(split))
    return env.left_out


def expert_plays(engine, tasks):
    return engine.play([(task, seed) for seed, task in enumerate(tasks)], ExpertAgent(engine.spec), Experience())


def attempt(engine, *moves, task=None):
    """A move is a shell command or a reply. It then finishes."""
    replies = [call("shell", command=move) if isinstance(move, str) else move for move in moves]
    return play_one(engine, Script(*replies, "Done."), task)
