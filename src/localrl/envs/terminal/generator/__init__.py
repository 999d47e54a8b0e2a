"""Seeded small tasks, with solutions: a function to repair, or a chore on files."""

from random import Random

from localrl.envs.terminal.generator.chores import CHORES, chore
from localrl.envs.terminal.generator.repairs import FUNCTIONS, repair
from localrl.envs.terminal.jobs import Contents, TerminalTask
from localrl.files import fingerprint
from localrl.records import Task, derive_seed

_UNSEEN = {"repair": 3, "chore": 2}
"""How many of the last families make up the unseen split, and are never trained on."""


def generate(count: int, seed: int, unseen: bool) -> dict[Task, TerminalTask]:
    """A task is named by what the agent sees of it, so one that comes up twice is in one split."""
    jobs: dict[Task, TerminalTask] = {}
    rng = Random(derive_seed("terminal", seed, unseen))
    while len(jobs) < count:
        kind = rng.choice(("repair", "chore"))
        numbers = range(len(FUNCTIONS if kind == "repair" else CHORES))
        family = rng.choice(numbers[-_UNSEEN[kind] :] if unseen else numbers[: -_UNSEEN[kind]])
        instruction, contents = (repair if kind == "repair" else chore)(family, rng)
        task = Task(f"{kind}-{fingerprint(instruction, contents.files)[:10]}", kind)
        jobs.setdefault(task, _job(instruction, contents))
    return jobs


def _job(instruction: str, contents: Contents) -> TerminalTask:
    return TerminalTask(instruction, lambda: contents)
