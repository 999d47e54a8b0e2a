"""The interface that every sampler has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from localrl.records import Episode

_COLDEST, _HOTTEST = 1e-5, 1e5


@dataclass(frozen=True)
class Decoding:
    """Sampling settings. There is no top-p or top-k, as the trainer could not reproduce log-probs taken after them."""

    temperature: float
    max_tokens: int
    stop_ids: frozenset[int]

    def __post_init__(self) -> None:
        """A temperature next to 0 is greedy. Dividing logits by it, or by a vast one, would overflow."""
        object.__setattr__(self, "temperature", 0.0 if self.temperature < _COLDEST else min(self.temperature, _HOTTEST))


@dataclass(frozen=True, eq=False)
class Prompt:
    """The token ids to continue, with the seed for their reply."""

    ids: list[int]
    seed: int
    episode: Episode | None = None
    """A sampler with a cache keeps the last turn of an episode until that ends."""
    decoding: Decoding | None = None
    """In place of the batch's."""
    role: str = "policy"
    """Each has its own last turn."""
    watch: Callable[[list[int]], bool] | None = None
    """Is shown the reply after each token, where the sampler can, and ends it by returning False."""


@dataclass
class Sample:
    """A sampled reply."""

    ids: list[int] = field(default_factory=list)
    """Ends with the stop token, unless it was cut off."""
    logprobs: list[float] = field(default_factory=list)
    """At the sampling temperature. Empty where the sampler has none."""
    versions: list[int] = field(default_factory=list)
    """For each token, how many GRPO steps the weights that sampled it had completed. Empty outside GRPO."""


class Sampler(Protocol):
    """Turns prompts into samples."""

    continuous: bool = False
    """Whether prompts can join while others are being answered."""

    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> Sequence[Sample | None]:
        """Does some of the work. A prompt that gets None is to be given again, as the same object."""


def complete(sampler: Sampler, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
    samples: dict[Prompt, Sample] = {}
    while left := [prompt for prompt in prompts if prompt not in samples]:
        answers = zip(left, sampler.advance(left, decoding), strict=True)
        samples |= {prompt: sample for prompt, sample in answers if sample}
    return [samples[prompt] for prompt in prompts]
