"""What the episode loop needs of an environment."""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Protocol

from localrl.chat.tool_calls import string_tool
from localrl.records import ACT, Action, Episode, Message, Task, Tool

HAND = "hand"
"""The place of an item that the agent carries."""

COMMAND_TOOLS = (string_tool(ACT, "Do one command.", "command"),)

NO_VERDICT = (
    "Nothing gives an episode a score: name a reward function in env.verdict, give the rows an `answer` column, "
    "or give the class a get_reward method."
)

USUAL_VALIDATION_TASKS = 32
_FEWEST_TO_DIVIDE = 64

Expert = Generator[Action, str, None]
"""Yields actions and is sent their results. Unless it replays a task's solution, it sees only what a model would."""


class Mistake(Action):
    """An action that an expert knows the game will refuse. It is there to show what to do next, and is not imitated."""


class EnvFailure(Exception):
    """The game crashed or hung. That costs the episode, and is not held against the model."""


class Unresponsive(EnvFailure):
    """The process of the user's class ended, or gave no answer in time. While it grades, that is a loss."""


@dataclass(frozen=True)
class StepResult:
    observation: str
    valid: bool = True
    done: bool = False
    won: bool = False
    flag: str = ""
    """What the monitor caught. It ends the episode."""


@dataclass(frozen=True)
class Verdict:
    won: bool
    score: float
    reason: str = ""
    flagged: bool = False


@dataclass
class ParsedObservation:
    """What the text of one observation says."""

    goal: str = ""
    scope: str = ""
    """A name for a world that stays the same between episodes, such as one house."""
    places: list[str] = field(default_factory=list)
    """All the places that there are to search, where the text lists them."""
    at: str = ""
    contents: dict[str, list[str]] = field(default_factory=dict)
    """Everything that is at a place."""
    moved: dict[str, str] = field(default_factory=dict)
    """Items that the agent moved, and where to."""
    states: dict[str, str] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    """What is now known of each subject, where the world is not one of places and items."""
    result: str = ""
    """What to remember of the action that had this answer."""


Perceive = Callable[[str], ParsedObservation]
Rate = Callable[[Episode, Action], int]
_REMEMBERED_CHARS = 200


def perceive_result(observation: str) -> ParsedObservation:
    """For tools of which nothing is known."""
    return ParsedObservation(goal=observation, result=" ".join(observation.split())[:_REMEMBERED_CHARS])


def tasks_of(split: str, pool: Callable[[str], list[Task]], set_aside: int | None) -> list[Task]:
    """Validation takes the first training tasks, so that choosing a checkpoint never sees those of evaluation.

    A task that is held out comes once, as its copies would pass for further evidence. In training they add weight.
    """
    if split not in ("train", "validation"):
        return list(dict.fromkeys(pool(split)))
    tasks = pool("train")
    distinct = list(dict.fromkeys(tasks))
    if set_aside is None:
        set_aside = min(len(distinct) // 8, USUAL_VALIDATION_TASKS) if len(distinct) >= _FEWEST_TO_DIVIDE else 0
    aside = dict.fromkeys(distinct[:set_aside])
    return list(aside) if split == "validation" else [task for task in tasks if task not in aside]


class EnvSession(Protocol):
    opening: str
    history: Sequence[Message] = ()
    """What comes before the opening. A system message takes the place of the environment's instructions."""
    world: Any = None
    """What rewards may read, for as long as the game is open."""

    def step(self, action: Action) -> StepResult: ...

    def finish(self, episode: Episode) -> Verdict | None:
        """Grades an episode once the agent can do no more. None leaves it as its last step did."""
        return None

    def close(self) -> None:
        return


class Environment(Protocol):
    instructions: str
    max_steps: int
    tools: Sequence[Tool]
    withheld: Collection[str] = ()
    final_answer: bool = False
    """Whether a reply that calls nothing ends the episode."""
    has_verdict: bool = True
    """Whether an episode can be won. If not, it has only the recipe's rewards."""
    is_instant: bool = False
    """Whether its steps are so quick that sampling may as well wait for them."""
    has_world: bool = False
    """Whether its games have a `world`."""
    reversible: Collection[str] = ()
    """The verbs or tools whose effect can be undone."""
    rate: Rate | None = None
    """How good its scripted expert finds an action at this point, from 0 to 9. It sees only what a model would."""

    def tasks(self, split: str) -> list[Task]:
        """The tasks of `train`, `validation`, `seen` or `unseen`, in a fixed order whose prefixes are fair samples."""

    def start(self, task: Task) -> EnvSession: ...

    def perceive(self, observation: str) -> ParsedObservation:
        """The harness's only window on the world. It gets text alone, so it cannot read hidden state."""

    def expert(self, episode: Episode, rng: Random) -> Expert: ...

    def close(self) -> None:
        return
