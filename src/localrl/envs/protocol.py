"""What the episode loop needs of an environment."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from localrl.chat.tool_calls import string_tool
from localrl.records import ACT, Action, Task, Tool

HAND = "hand"
"""The place of an item that the agent carries."""

COMMAND_TOOLS = (string_tool(ACT, "Do one command.", "command"),)

Expert = Generator[Action, str, None]
"""Yields actions and is sent their results. It sees what a model would see, and no more."""


class EnvFailure(Exception):
    """The game crashed or hung. That costs the episode, and is not held against the model."""


@dataclass(frozen=True)
class Outcome:
    observation: str
    valid: bool = True
    done: bool = False
    won: bool = False


@dataclass
class Percept:
    """What the text of one observation says."""

    goal: str = ""
    scope: str = ""
    """A name for a world that stays the same between episodes, such as one house."""
    at: str = ""
    contents: dict[str, list[str]] = field(default_factory=dict)
    """Everything that is at a place."""
    moved: dict[str, str] = field(default_factory=dict)
    """Items that the agent moved, and where to."""
    states: dict[str, str] = field(default_factory=dict)


Perceive = Callable[[str], Percept]


def tasks_of(split: str, pool: Callable[[str], list[Task]], set_aside: int) -> list[Task]:
    """Validation takes the first training tasks, so that choosing a checkpoint never sees those of evaluation."""
    if split == "validation":
        return pool("train")[:set_aside]
    return pool(split)[set_aside if split == "train" else 0 :]


class Game(Protocol):
    opening: str

    def step(self, action: Action) -> Outcome: ...

    def close(self) -> None: ...


class Environment(Protocol):
    instructions: str
    max_steps: int

    @property
    def tools(self) -> Sequence[Tool]: ...

    def tasks(self, split: str) -> list[Task]:
        """The tasks of `train`, `validation`, `seen` or `unseen`, in a fixed order whose prefixes are fair samples."""

    def start(self, task: Task) -> Game: ...

    def perceive(self, observation: str) -> Percept:
        """The harness's only window on the world. It gets text alone, so it cannot read hidden state."""

    def expert(self, opening: str, steps_left: Callable[[], int], rng: Random) -> Expert: ...

    def close(self) -> None: ...
