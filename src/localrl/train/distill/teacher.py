"""A fixed teacher, and how far a student's samples are from it."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch.utils.checkpoint import checkpoint

from localrl.models.fused_lora import fused_layers
from localrl.models.logprobs import LOGIT_ROWS, model_inputs
from localrl.models.packing import Pack, Segment, pack
from localrl.models.policy import Policy

_ROWS = LOGIT_ROWS // 4
"""The loss holds about four times as many copies of the logits as GRPO's."""


def binned_kl(student: torch.Tensor, teacher: torch.Tensor, top_k: int) -> torch.Tensor:
    """[rows], from logits [rows, vocabulary]: KL(student || teacher) over the student's top tokens and one more bin.

    The last bin is summed from its own tokens. As 1 less the others, it would round to 0 for a confident model.
    """
    own, other = student.log_softmax(-1), teacher.log_softmax(-1)
    if top_k < own.shape[-1]:
        top = own.topk(top_k, -1).indices
        own, other = (
            torch.cat([logprobs.gather(-1, top), logprobs.scatter(-1, top, -torch.inf).logsumexp(-1, True)], -1)
            for logprobs in (own, other)
        )
    return (own.exp() * (own - other)).sum(-1)


class Teacher:
    """A frozen model that scores the student's own tokens, and gives the KL between the two."""

    def __init__(self, teacher: Policy, student: Policy) -> None:
        self._teacher, self._student = teacher, student
        # Models of one vocabulary may pad their heads to different sizes.
        self.vocabulary = int(min(teacher.head_weight.shape[0], student.head_weight.shape[0]))

    def kl(self, sequences: Sequence[Segment], top_k: int, scale: float | None = None) -> float:
        """The mean over the replies' tokens. With `scale`, it leaves the gradient of that many times the mean."""
        student, total = self._student, 0.0
        tokens = sum(len(sequence.trained) for sequence in sequences)
        share = student.shares_prefixes and self._teacher.shares_prefixes
        with student.training(), fused_layers(student), torch.no_grad() if scale is None else nullcontext():
            for packed in pack(sequences, student.limits.tokens, share):
                part = self._summed(packed, top_k) / tokens
                if scale is not None:
                    (part * scale).backward()
                total += part.item()
        return total

    def _summed(self, packed: Pack, top_k: int) -> torch.Tensor:
        student, teacher, size = self._student, self._teacher, self.vocabulary
        places, counts = torch.as_tensor(packed.sources, device=student.device).unique(return_counts=True)
        inputs = model_inputs(packed, student.device)
        with torch.no_grad(), teacher.training():
            taught = teacher.hidden(**inputs).flatten(0, 1)[places]
        own = student.hidden(**inputs).flatten(0, 1)[places]

        def summed(states: torch.Tensor, others: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            with torch.no_grad():
                target = teacher.logits(others)[:, :size]
            return (binned_kl(student.logits(states)[:, :size], target, top_k) * weights).sum()

        chunks = zip(own.split(_ROWS), taught.split(_ROWS), counts.split(_ROWS), strict=True)
        return torch.stack([checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]).sum()
