"""What an agent is asked, and what it answers."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from localrl.harness.verifier.questions import Question
from localrl.records import Ending, Episode, Message, Tokens, Tool

Role = Literal["policy", "verifier", "consolidator"]
Result = TypeVar("Result")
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
    """In place of the agent's own."""
    max_tokens: int | None = None
    """It is set where the reply is no action, but a verdict, a summary, a scaffold or edits. These have no thinking."""
    question: Question | None = None
    """What a verifier's messages say, for a scripted one."""


@dataclass(frozen=True)
class Completion:
    message: Message
    cut_off: bool = False
    tokens: Tokens | None = None
    billed: int = 0
    """The tokens that an endpoint says it read and wrote."""
    written: int = 0
    """Of those, the ones that it wrote, where they are told apart."""


@dataclass(frozen=True)
class CompletionError:
    ending: Ending
    error: str = ""


Completions = list[Completion | CompletionError]
Requesting = Generator[list[CompletionRequest], Completions, Result]
"""Work that needs replies. It yields those that can be sampled together, and is sent them in the same order."""


class Agent(Protocol):
    def reply(self, requests: Sequence[CompletionRequest]) -> Sequence[Completion | CompletionError | None]:
        """What gets None is asked again. An agent that is `continuous` can take new asks while it works on others."""


def shrinking(chars: int) -> Iterator[int]:
    """The sizes at which to try a question, until it fits."""
    yield chars
    while (chars := chars // 2) >= _FEWEST_CHARS:
        yield chars


def fitted(asks_within: Callable[[int], list[CompletionRequest]], chars: int) -> Requesting[Completions]:
    """Asks again, showing less, whatever was too long for the model."""
    whole, *smaller = shrinking(chars)
    answers = yield asks_within(whole)
    for size in smaller:
        again = [
            i for i, one in enumerate(answers) if isinstance(one, CompletionError) and one.ending == "out_of_context"
        ]
        if not again:
            break
        shorter = asks_within(size)
        for index, answer in zip(again, (yield [shorter[index] for index in again]), strict=True):
            answers[index] = answer
    return answers


def outages(answers: Completions) -> int:
    return sum(isinstance(answer, CompletionError) and answer.ending == "failed" for answer in answers)


def cost_of(answers: Completions) -> int:
    """Tokens read and written for asks that were no turn of the episode, counting once what their prompts share."""
    total, previous = 0, list[int]()
    for reply in (answer for answer in answers if isinstance(answer, Completion)):
        if reply.tokens:
            total += len(Tokens.after(previous, reply.tokens.added, []).added) + len(reply.tokens.reply)
            previous = reply.tokens.added
        else:
            total += reply.billed
    return total
