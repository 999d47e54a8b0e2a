"""The base classes of environments and their sessions, and the records that they return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from random import Random
from typing import Any

from localrl.chat.tool_calls import string_tool
from localrl.errors import InputError, suggest
from localrl.records import ACT, HARNESS_PARAMETERS, Action, Episode, Message, Task, Tool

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
    """An action that an expert knows will be refused. The recovery from it is imitated, and the action is not."""


class EnvFailure(Exception):
    """The environment crashed or hung. The episode is left out of training and scores."""


class Unresponsive(EnvFailure):
    """The process of the user's class ended, or gave no answer in time. While it grades, that is a loss."""


@dataclass(frozen=True)
class StepResult:
    """The environment's answer to one action."""

    observation: str
    valid: bool = True
    """False if the action was refused."""
    done: bool = False
    won: bool = False
    flag: str = ""
    """Describes an attempt to cheat, and ends the episode."""


@dataclass(frozen=True)
class Verdict:
    """The grade of a finished episode. It is `flagged` if the agent cheated."""

    won: bool
    score: float
    reason: str = ""
    flagged: bool = False


@dataclass
class ParsedObservation:
    """The facts that the harness takes from one observation."""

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
    """The default parser: it remembers the start of each observation."""
    return ParsedObservation(goal=observation, result=" ".join(observation.split())[:_REMEMBERED_CHARS])


def require_callable(tool: Tool, as_text: bool) -> None:
    """Refuses a user's tool that the model could not call."""
    name = tool["function"]["name"]
    if name == ACT or name in HARNESS_PARAMETERS:
        raise InputError(f"localrl has an action named {name} already. Rename the tool.")
    if as_text and (len(tool["function"]["parameters"]["properties"]) != 1 or not name.islower()):
        raise InputError(
            f"In text, a tool has a lower-case name and one argument, unlike {name}. Set agent.actions=tools."
        )


def require_tools(setting: str, names: Iterable[str], tools: Sequence[Tool]) -> None:
    """A misspelt name would otherwise have no effect, in silence."""
    known = [tool["function"]["name"] for tool in tools]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"{setting}: there is no tool '{unknown[0]}'. {suggest(unknown[0], known)}")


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


class EnvSession(ABC):
    """One episode's state in an environment. A subclass sets `opening` and defines `step`."""

    opening: str
    """The first observation, which states the task."""
    history: Sequence[Message] = ()
    """Messages before the opening. A system message replaces the environment's instructions."""
    world: Any = None
    """An object that reward functions may read until the session is closed."""

    @abstractmethod
    def step(self, action: Action) -> StepResult: ...

    def finish(self, episode: Episode) -> Verdict | None:
        """Grades the episode once it has ended. None keeps the result of its last step."""
        return None

    def close(self) -> None:
        return


class Environment(ABC):
    """A source of tasks, which starts a session for each episode. A subclass defines `tasks` and `start`."""

    instructions: str = ""
    """The start of the system prompt."""
    max_steps: int
    tools: Sequence[Tool] = COMMAND_TOOLS
    withheld: Collection[str] = ()
    """Tools that exist and are not offered. Calling one counts as cheating."""
    final_answer: bool = False
    """Whether a reply that calls nothing ends the episode."""
    several_calls: bool = False
    """Whether a reply may call several tools. With no harness, nothing is then added to the instructions."""
    read_only: Collection[str] = ()
    """Tools that change nothing, so that hindsight can ask whether a call of one was needed."""
    has_verdict: bool = True
    """Whether an episode can be won. If not, it has only the recipe's rewards."""
    is_instant: bool = False
    """Whether its steps are so quick that sampling may as well wait for them."""
    has_world: bool = False
    """Whether its sessions have a `world`."""
    reversible: Collection[str] = ()
    """The verbs or tools whose effect can be undone."""
    rate: Rate | None = None
    """How good its scripted expert finds an action at this point, from 0 to 9. It sees only what a model would."""

    @abstractmethod
    def tasks(self, split: str) -> list[Task]:
        """The tasks of `train`, `validation`, `seen` or `unseen`, in a fixed order whose prefixes are fair samples.

        A user's class is never asked for `validation`, and its order does not matter: `CustomEnv` sees to both.
        """

    @abstractmethod
    def start(self, task: Task) -> EnvSession:
        """Starts an episode. Several threads may call it at once."""

    def usable(self, tasks: Iterable[Task], most: int | None = None) -> list[Task]:
        """The first `most` of these that can be played, where that is found out only when a task is first needed."""
        return list(islice(tasks, most))

    def opening_of(self, task: Task) -> str:
        """The text by which a held-out task is recognised in training data."""
        with closing(self.start(task)) as session:
            return session.opening

    def perceive(self, observation: str) -> ParsedObservation:
        """Parses an observation for the harness. It gets text alone, so that it cannot read hidden state."""
        return perceive_result(observation)

    def expert(self, episode: Episode, rng: Random) -> Expert:
        """Plays an episode for `sft.demonstrations`."""
        raise NotImplementedError

    @property
    def has_expert(self) -> bool:
        return type(self).expert is not Environment.expert

    def close(self) -> None:
        return
