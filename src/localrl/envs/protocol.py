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


class Game(Protocol):
    opening: str

    def step(self, action: Action) -> Outcome: ...

    def close(self) -> None: ...


class Environment(Protocol):
    instructions: str
    tools: Sequence[Tool]
    max_steps: int

    def tasks(self, split: str) -> list[Task]:
        """The tasks of `train`, `seen` or `unseen`, in a fixed order whose every prefix is a fair sample."""

    def start(self, task: Task) -> Game: ...

    def perceive(self, observation: str) -> Percept:
        """The harness's only window on the world. It gets text alone, so it cannot read hidden state."""

    def expert(self, opening: str, steps_left: Callable[[], int], rng: Random) -> Expert: ...

    def close(self) -> None: ...
