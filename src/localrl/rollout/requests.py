"""Completion requests, their results, and the protocol of the agents that serve them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from localrl.harness.verifier.questions import Question
from localrl.records import Ending, Episode, Message, Tokens, Tool

Role = Literal["policy", "verifier", "consolidator"]
T = TypeVar("T")
_FEWEST_CHARS = 200


@dataclass(frozen=True, eq=False)
class CompletionRequest:
    """A request for one reply."""

    messages: list[Message]
    tools: Sequence[Tool]
    seed: int
    episode: Episode
    shown: dict[str, str] = field(default_factory=dict)
    role: Role = "policy"
    temperature: float | None = None
    """Overrides the agent's temperature."""
    max_tokens: int | None = None
    """It is set where the reply is no action, but a verdict, a summary, a scaffold or edits. These have no thinking."""
    question: Question | None = None
    """What a verifier's messages say, for a scripted one."""


@dataclass(frozen=True)
class Completion:
    """An agent's reply to a request."""

    message: Message
    cut_off: bool = False
    tokens: Tokens | None = None
    billed: int = 0
    """The tokens that an endpoint says it read and wrote."""
    written: int = 0
    """Of those, the ones that it wrote, where they are told apart."""


@dataclass(frozen=True)
class CompletionError:
    """Why a request got no reply, as the ending that its episode gets. It is returned, never raised."""

    ending: Ending
    error: str = ""


Polled = Completion | CompletionError | None
"""None means that the reply is still being generated: pass the same request again."""
Completions = list[Completion | CompletionError]
Requesting = Generator[list[CompletionRequest], Completions, T]
"""A routine that needs completions. It yields requests that can be sampled together, and is sent theirs in order."""


class Agent(Protocol):
    """Anything that turns requests into completions: a local model, an endpoint or a scripted expert.

    One that sets `continuous = True` accepts new requests while it is still generating others.
    """

    def reply(self, requests: Sequence[CompletionRequest]) -> Sequence[Polled]:
        """One entry for each request, in order."""


class ThreadedAgent(ABC):
    """An agent that answers each request in a thread of its own, as most of its time is spent waiting."""

    def reply(self, requests: Sequence[CompletionRequest]) -> Completions:
        if len(requests) == 1:
            return [self._reply(requests[0])]
        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(self._reply, requests))

    @abstractmethod
    def _reply(self, request: CompletionRequest) -> Completion | CompletionError: ...


def shrinking(chars: int) -> Iterator[int]:
    """The sizes at which to try a question, until it fits."""
    yield chars
    while (chars := chars // 2) >= _FEWEST_CHARS:
        yield chars


def shrink_to_fit(requests_within: Callable[[int], list[CompletionRequest]], chars: int) -> Requesting[Completions]:
    """Repeats, with a shorter prompt, each request that did not fit in the model's context."""
    whole, *smaller = shrinking(chars)
    completions = yield requests_within(whole)
    for size in smaller:
        endings = (isinstance(one, CompletionError) and one.ending for one in completions)
        if not (again := [index for index, ending in enumerate(endings) if ending == "out_of_context"]):
            break
        shorter = requests_within(size)
        for index, completion in zip(again, (yield [shorter[index] for index in again]), strict=True):
            completions[index] = completion
    return completions


def outages(completions: Completions) -> int:
    return sum(isinstance(completion, CompletionError) and completion.ending == "failed" for completion in completions)


def cost_of(completions: Completions) -> int:
    """Tokens read and written for requests that were no turn of the episode, counting once what their prompts share."""
    total, previous = 0, list[int]()
    for reply in (completion for completion in completions if isinstance(completion, Completion)):
        if reply.tokens:
            total += len(Tokens.after(previous, reply.tokens.added, []).added) + len(reply.tokens.reply)
            previous = reply.tokens.added
        else:
            total += reply.billed
    return total
