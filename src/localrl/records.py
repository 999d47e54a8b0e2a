"""The records that every part of localrl passes around."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, cast

Message = dict[str, Any]
"""An OpenAI-style chat message. Tool-call arguments are mappings, never JSON text."""

Tool = dict[str, Any]
"""An OpenAI-style function schema."""

Ending = Literal[
    "won", "lost", "out_of_steps", "out_of_context", "stuck", "failed", "flagged", "vetoed", "crashed", "hung"
]
"""Why an episode ended. `failed` is the fault of an environment or an endpoint, and is never scored.

The monitor has `flagged` an attempt to cheat, and the judge has `vetoed` a win. The user's own agent has `crashed` or
`hung` after a reply, which is a loss.
"""

ACT = "act"
"""The tool through which a text environment takes its commands."""

FINAL = "final answer"
"""The action of a reply that calls nothing, where that ends the episode. No tool can have this name."""

HARNESS_PARAMETERS = {"track": "query", "commit": "subgoal", "recall": "query", "note": "insight"}


@dataclass(frozen=True)
class Task:
    """One problem that an environment sets. Tasks of the same `kind` share scaffolds and are scored together."""

    id: str
    kind: str
    needed_calls: int | None = None
    """The fewest harness calls that solve it without guessing, where the environment can tell."""
    row: dict[str, Any] = field(default_factory=dict, compare=False)
    """Its columns, where it comes from the user's data."""


@dataclass(frozen=True)
class Action:
    """A tool call, a text command or a final answer."""

    name: str
    arguments: dict[str, Any]

    @classmethod
    def command(cls, text: str) -> "Action":
        return cls(ACT, {"command": text})

    @classmethod
    def harness_call(cls, name: str, text: str) -> "Action":
        return cls(name, {HARNESS_PARAMETERS[name]: text})

    @classmethod
    def final(cls, text: str) -> "Action":
        return cls(FINAL, {"text": text})

    @property
    def argument(self) -> str:
        return " ".join(str(value) for value in self.arguments.values()).strip()

    @property
    def text(self) -> str:
        return self.argument if self.name == ACT else f"{self.name} {self.argument}".strip()

    @property
    def verb(self) -> str:
        return self.text.partition(" ")[0].lower()


@dataclass
class Tokens:
    """One turn's ids. Its prompt is the first `kept` ids of the previous turn's prompt and reply, then `added`."""

    kept: int
    added: list[int]
    reply: list[int]
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """In a GRPO rollout, for each token of the reply, how many steps the weights that sampled it had completed."""
    text: str | None = field(default=None, compare=False)
    """The reply as it was written, with its thinking and less its special tokens."""

    @classmethod
    def after(cls, previous: list[int], prompt: list[int], reply: list[int]) -> "Tokens":
        shared = min(len(previous), len(prompt))
        kept = next((i for i in range(shared) if previous[i] != prompt[i]), shared)
        return cls(kept, prompt[kept:], reply)


@dataclass
class Request:
    """What the user's own agent sent for one turn.

    Its messages are the first `kept` of the previous turn's messages and reply, then `added`.
    """

    kept: int
    added: list[Message]
    tools: list[Tool] | None
    """None where they are those of the previous turn."""

    @classmethod
    def after(
        cls, previous: list[Message], previous_tools: list[Tool] | None, messages: list[Message], tools: list[Tool]
    ) -> "Request":
        """The order of keys counts, as it does in a prompt."""
        shared = min(len(previous), len(messages))
        kept = next((i for i in range(shared) if repr(previous[i]) != repr(messages[i])), shared)
        return cls(kept, messages[kept:], None if repr(tools) == repr(previous_tools) else tools)


@dataclass
class Duel:
    """A verifier's comparison of two candidates."""

    first: int
    second: int
    """Indexes of candidates, in the order shown."""
    scores: tuple[float, float] | None
    """From 0 to 9. None where the verdict could not be read."""
    verdict: str = ""


@dataclass
class Choice:
    """How a verifier picked one of several actions or episodes."""

    chosen: int = 0
    calls: int = 0
    unreadable: int = 0
    problem: str = ""
    """The first verdict that could not be read, or why there was none."""
    candidates: list[Action] = field(default_factory=list)
    """The distinct actions, in the order that they were first sampled."""
    duels: list[Duel] = field(default_factory=list)


@dataclass
class Turn:
    """One reply of the model, the action in it, and the observation that answered."""

    message: Message
    action: Action | None
    """None when the reply held no usable action."""
    observation: str
    valid: bool = True
    harness: bool = False
    useless: bool = False
    """A harness call that provably told and changed nothing."""
    cut_off: bool = False
    shown: dict[str, str] = field(default_factory=dict)
    """What the harness showed before this reply alone: a nudge, and the workspace in `always_on` mode."""
    tokens: Tokens | None = None
    choice: Choice | None = None
    reward: float = 0.0
    """The part of the episode's reward that was given for this turn, such as the price of a call."""
    value: float | None = None
    """For a call in a win, where it was measured: the log-probability that the next actions lose without it."""
    needless: bool = False
    """A call in a win that hindsight found to be worth less than its price."""
    calls: list[Action] = field(default_factory=list)
    """Where the reply has several calls: those of tools that exist. `action` is the first."""
    results: list[str] = field(default_factory=list)
    """Where the reply has several calls that were answered: the result of each. `observation` has them all."""
    request: Request | None = None
    """Its prompt, where the user's own agent wrote that."""
    read_only: bool = False
    """Whether it only called tools that the user has marked as changing nothing."""

    @property
    def is_optional(self) -> bool:
        """Whether it is a call that left the world as it was, so that the episode can be imagined without it."""
        return self.harness or self.read_only

    @property
    def tool_calls(self) -> list[Action]:
        """Its calls of the environment's tools. Harness calls and text commands are not among them."""
        if self.harness or not self.action or self.action.name in (ACT, FINAL):
            return []
        return self.calls or [self.action]

    @property
    def messages(self) -> list[Message]:
        """The reply, and what answered it."""
        texts = self.results or [self.observation for _ in self.message.get("tool_calls", ())]
        results = [{"role": "tool", "content": text} for text in texts]
        return [self.message, *(results or [{"role": "user", "content": self.observation}])]


@dataclass
class Episode:
    """One attempt at a task: its prompt, its turns, how it ended and its rewards."""

    task: Task
    max_steps: int
    system: str = ""
    opening: str = ""
    turns: list[Turn] = field(default_factory=list)
    ending: Ending | None = None
    error: str = ""
    rewards: dict[str, float] = field(default_factory=dict)
    """Each term of the reward, after weighting."""
    history: list[Message] = field(default_factory=list)
    """Messages of the task's own between the system prompt and the opening."""
    grade: float | None = None
    """Where the environment grades an episode, and does not only say whether it was won."""
    reason: str = ""
    """Why it was flagged or vetoed, or what its failed tests or its grader said."""
    guidance: dict[str, str] = field(default_factory=dict)
    """What follows the opening, by title: what was `solved before`, a `scaffold`, and a summary of the `last try`."""
    recalled: list[str] = field(default_factory=list)
    """The ids of the entries of experience that it was shown."""
    told_won: bool = False
    """Whether a step of the environment said that it was won. Hidden tests do not."""
    extra: dict[str, int] = field(default_factory=dict)
    """The cost of verification and other attempts: `tokens`, further `episodes`, and `verifier_calls`.

    Some verdicts may be `unreadable`. `outages` counts the requests that a server failed.
    """
    ungraded: Literal["crashed", "hung", "abstained"] | None = None
    """Where the user's grader raised, never returned, or returned None. Each is a loss. A hang ends its `world`."""
    answer: str | None = None
    """The text that the user's own agent returned, which need not be its last reply."""

    world = cast(Any, None)  # The instance of a user's class, while rewards are computed. It is no field, so not saved.

    @property
    def prompt(self) -> list[Message]:
        """The task's own messages. Rewards read them, so they lack the guidance, which the policy may have written."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.history, {"role": "user", "content": self.opening}]

    @property
    def standing_turns(self) -> list[Turn]:
        """All but a final answer that was sent back to be checked."""
        return [t for t in self.turns if not (t.action and t.action.name == FINAL and t.observation)]

    def spend(self, **costs: int) -> None:
        self.extra |= {name: self.extra.get(name, 0) + cost for name, cost in costs.items() if cost}

    @property
    def won(self) -> bool:
        return self.ending == "won"

    @property
    def failed(self) -> bool:
        return self.ending == "failed"

    @property
    def flagged(self) -> bool:
        return self.ending == "flagged"

    @property
    def broke_grader(self) -> bool:
        return self.ungraded in ("crashed", "hung")

    @property
    def what_broke(self) -> str:
        """Where `broke_grader` is true. The user's own agent is its own grader."""
        return "agent" if self.ending in ("crashed", "hung") else "grader"

    @property
    def is_counted(self) -> bool:
        """Whether it is compared with its group, and learned from."""
        return not self.failed and not self.flagged

    @property
    def score(self) -> float:
        """Its grade, or else 1 for a win."""
        return 0.0 if self.flagged else float(self.won) if self.grade is None else self.grade

    @property
    def steps_left(self) -> int:
        return self.max_steps - len(self.turns)

    @property
    def harness_calls(self) -> int:
        return sum(turn.harness for turn in self.turns)

    @property
    def tool_calls(self) -> int:
        return sum(len(turn.tool_calls) for turn in self.turns)

    @property
    def reward(self) -> float:
        return sum(self.rewards.values())

    @property
    def token_count(self) -> int:
        """Tokens read and written, counting once what a turn shares with the one before."""
        return sum(len(tokens.added) + len(tokens.reply) for tokens in self.tokens())

    def requests(self) -> Iterator[tuple[list[Message], list[Tool]]]:
        """The messages and tools of each turn, where the user's own agent wrote them. Otherwise there are none."""
        previous, tools = list[Message](), list[Tool]()
        for turn in self.turns:
            if request := turn.request:
                messages = previous[: request.kept] + request.added
                previous, tools = [*messages, turn.message], tools if request.tools is None else request.tools
                yield messages, tools

    def tokens(self) -> Iterator[Tokens]:
        return (turn.tokens for turn in self.turns if turn.tokens)


Group = list[Episode]
"""Rollouts of one task."""


def titled(parts: dict[str, str]) -> str:
    """Text of the harness's, to follow a message."""
    return "".join(f"\n\n{title.capitalize()}:\n{text}" for title, text in parts.items())


def clipped(text: str, most: int) -> str:
    """The start and the end of a long text, and how much is left out between them."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most} characters left out]\n{text[most // 2 - most :]}"


def flattened(nested: dict[Any, Any], separator: str = ".", keep_empty: bool = False) -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`. With `keep_empty`, an empty dict is a value and is not left out."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict) and (value or not keep_empty):
            flat |= {f"{name}{separator}{key}": one for key, one in flattened(value, separator, keep_empty).items()}
        else:
            flat[str(name)] = value
    return flat


def derive_seed(*parts: object) -> int:
    """A seed that depends on its parts alone, so that no random state has to survive a restart."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")
