"""Times an episode's container, runs 8 at once, kills their run, and counts the containers that are left.

python -m benchmarks.containers            # Podman, with a temporary store and an image of this machine's programs
python -m benchmarks.containers IMAGE      # your own engine, and a base image that it can get
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import TypeVar

import psutil

from localrl.envs.protocol import EnvSession
from localrl.envs.terminal.engine import Engine
from localrl.envs.terminal.env import TerminalEnv
from localrl.recipe.environments import TerminalSettings
from localrl.records import Action, Episode

T = TypeVar("T")
AT_ONCE = 8
SOLUTION = "echo hitch > knot.txt"


def write_task(folder: Path, image: str) -> None:
    files = {
        "instruction.md": "Write the word hitch to knot.txt.",
        "task.toml": "",
        "environment/Dockerfile": f"FROM {image}\nWORKDIR /app\nRUN for n in $(seq 100); do echo $n > $n.txt; done\n",
        "tests/test.sh": "grep -qx hitch knot.txt; echo $((! $?)) > /logs/verifier/reward.txt\n",
        "solution/solve.sh": SOLUTION,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def open_env(folder: Path) -> TerminalEnv:
    """As a run does when it starts or resumes."""
    return TerminalEnv(TerminalSettings(name="terminal", tasks=str(folder), held_out=0, command_seconds=600))


def timed(times: list[float], function: Callable[..., T], *arguments: object) -> T:
    started = time.monotonic()
    result = function(*arguments)
    times.append(time.monotonic() - started)
    return result


def shell(session: EnvSession, command: str) -> None:
    session.step(Action("shell", {"command": command}))


def play(env: TerminalEnv, count: int, at_once: int, engine: Engine) -> None:
    task, times = env.tasks("train")[0], {name: list[float]() for name in ("start", "command", "grading")}

    def finish(session: EnvSession) -> bool:
        for command in ("true", "ls", "cat 1.txt", "true", SOLUTION):
            timed(times["command"], shell, session, command)
        verdict = timed(times["grading"], session.finish, Episode(task, 1))
        return bool(verdict and verdict.won)

    wins, running = 0, 0
    with ThreadPoolExecutor(at_once) as threads:
        for _ in range(count // at_once):
            sessions = list(threads.map(lambda _: timed(times["start"], env.start, task), range(at_once)))
            running = max(running, len(engine.containers()))
            wins += sum(threads.map(finish, sessions))
    print(f"{running} at once: {wins} of {count} won, load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    for name, seconds in times.items():
        print(f"  {name}: median {median(seconds):.3f} s, slowest {max(seconds):.3f} s", flush=True)


def hold(folder: Path) -> None:
    env = open_env(folder)
    sessions = [env.start(env.tasks("train")[0]) for _ in range(AT_ONCE)]
    with ThreadPoolExecutor(AT_ONCE) as threads:
        commands = threads.map(lambda session: shell(session, "sleep 600"), sessions)
        print(flush=True)
        list(commands)


def kill_and_resume(folder: Path, engine: Engine) -> None:
    """The engine's clients are killed too, as when a notebook or a job is stopped."""
    command = [sys.executable, "-m", "benchmarks.containers", "--hold", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        assert run.stdout and run.stdout.readline()
        before = len(engine.containers())
        for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    after = len(engine.containers())
    open_env(folder)
    print(f"containers: {before} running, {after} just after SIGKILL, {len(engine.containers())} after the resume")


def main(image: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_task(folder := Path(name), image)
        env, engine = open_env(folder), Engine()
        play(env, AT_ONCE, 1, engine)
        play(env, AT_ONCE, AT_ONCE, engine)
        kill_and_resume(folder, engine)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--hold"]:
        hold(Path(sys.argv[2]))
    elif sys.argv[1:]:
        main(sys.argv[1])
    else:
        from tests.support.containers import BASE, private_podman

        with private_podman():
            main(BASE)
