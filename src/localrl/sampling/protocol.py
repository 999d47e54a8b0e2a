"""What a sampler is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Decoding:
    """There is no top-p or top-k: the trainer could not reproduce log-probs that were taken after them."""

    temperature: float
    max_tokens: int
    stop_ids: frozenset[int]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    seed: int


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)
    """Ends with the stop token, unless it was cut off."""
    logprobs: list[float] = field(default_factory=list)
    """At the sampling temperature. Empty where the sampler has none."""


class Sampler(Protocol):
    def sample(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        """One that is short of memory answers only the first prompts."""
