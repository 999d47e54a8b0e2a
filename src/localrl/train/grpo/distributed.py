"""Data-parallel GRPO updates, under `accelerate launch`.

The first process runs the recipe. The others only compute gradients: each is sent the adapter and some groups, and
keeps no state, so checkpoints and resuming are those of one process. Adapters are small, so they go through gloo.
"""

import os
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch

from localrl.errors import RunError
from localrl.models.policy import Policy
from localrl.recipe.grpo import GrpoSettings
from localrl.train.grpo.gradient import Objective, TrainingSample

_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "ACCELERATE_")
_IDLE = timedelta(days=7)
"""The others wait through SFT and the rollouts."""


class ProcessGroup:
    """The processes of one `accelerate launch`, which share the work of each update."""

    def __init__(self, group: Any) -> None:
        self.rank: int = group.rank()
        self._group = group

    def backward(self, objective: Objective, groups: Sequence[list[TrainingSample]], scale: float) -> dict[str, float]:
        """As `Objective.backward`. A group stays whole, as its rollouts share their prefixes."""
        shares: list[list[TrainingSample]] = [[] for _ in range(self._group.size())]
        for group in sorted(groups, key=_tokens, reverse=True):
            min(shares, key=_tokens).extend(group)
        self._broadcast((objective.policy.weights(), objective.reference, shares, scale))
        return self._contribute(objective, shares[0], scale)

    def dismiss(self) -> None:
        self._broadcast(None)

    def assist(self, policy: Policy, settings: GrpoSettings) -> None:
        """Until the first process dismisses it."""
        while job := self._broadcast(None):
            weights, reference, shares, scale = job
            policy.set_weights(weights)
            self._contribute(Objective(policy, settings, reference), shares[self.rank], scale)
            policy.model.zero_grad()

    def _contribute(self, objective: Objective, share: list[TrainingSample], scale: float) -> dict[str, float]:
        own = objective.backward(share, scale)
        parameters = list(objective.policy.parameters().values())
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten().cpu() for p in parameters])
        with _explained():
            self._group.allreduce([flat]).wait()
        for parameter, summed in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = summed.view_as(parameter).to(parameter.device, copy=True)
        sums: Counter[str] = Counter()
        for rank in range(self._group.size()):
            sums.update(self._broadcast(own, rank))
        return dict(sums)

    def _broadcast(self, content: Any, source: int = 0) -> Any:
        """Returns the source's content, in every process."""
        packed = bytearray(pickle.dumps(content))
        size = torch.tensor([len(packed)])
        with _explained():
            self._group.broadcast(size, source).wait()
            packed = packed if self.rank == source else bytearray(int(size))
            self._group.broadcast(torch.frombuffer(packed, dtype=torch.uint8), source).wait()
        return content if self.rank == source else pickle.loads(packed)


@cache
def join() -> ProcessGroup:
    """Hides the launch from the libraries, for whom each process works alone."""
    with _explained():
        distributed: Any = torch.distributed
        store, rank, size = next(distributed.rendezvous("env://"))
        group = distributed.ProcessGroupGloo(distributed.PrefixStore("localrl", store), rank, size, _IDLE)
    for name in [name for name in os.environ if name.startswith(_LAUNCHER)]:
        del os.environ[name]
    return ProcessGroup(group)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(f"Another process of this run has stopped, or cannot be reached: {str(error)[:200]}") from None


def _tokens(examples: Sequence[TrainingSample]) -> int:
    return sum(len(example.segment.ids) for example in examples)
