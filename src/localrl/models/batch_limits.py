"""How much is computed at once. It starts at the recipe's values, and shrinks when the GPU runs out of memory."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from localrl import console

T = TypeVar("T")


@dataclass
class BatchLimits:
    """The largest batches that the trainer and the sampler may use."""

    tokens: int
    """The most in one forward pass."""
    rollouts: int | None = None
    """The most that are sampled at once. None is as many as are asked for."""
    cached_tokens: int | None = None
    """The most that the KV pool needs room for. None is as many as memory allows."""
    pool_share: float = 1.0
    """Of its usual size, what a KV pool takes. It is no number of tokens, as a verifier's pool is the smaller."""

    def lower_tokens(self, failed: int) -> None:
        self.tokens = max(min(self.tokens, failed) // 2, 1)
        console.warn(f"Out of memory. Trying again, as if model.token_budget were {self.tokens}.")

    def lower_rollouts(self, failed: int) -> None:
        self.rollouts = failed // 2
        console.warn(
            f"Out of memory. Trying again, as if agent.parallel were {self.rollouts}. Sampling can take twice as long."
        )


def unless_out_of_memory(work: Callable[[], T]) -> T | None:
    """None if memory ran out. What the work held is then free again."""
    try:
        return work()
    except torch.OutOfMemoryError:
        pass  # Inside this block, the traceback still holds the tensors.
    release()
    return None


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
