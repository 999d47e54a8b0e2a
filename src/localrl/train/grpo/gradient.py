"""The gradient of the GRPO and imitation losses over some sequences. Several processes can each take a share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from localrl.models.packing import Ints, Segment, segments
from localrl.models.passes import logprobs_of, run, within_memory
from localrl.models.policy import Policy, Weights
from localrl.models.prefix_chunks import Chunk
from localrl.recipe.grpo import GrpoSettings
from localrl.records import Group
from localrl.train.grpo.advantages import Estimator
from localrl.train.grpo.loss import clipped_loss, kl_estimate, staleness_weight


@dataclass(frozen=True)
class TrainingSample:
    """A token sequence to train on. Each list has an entry for each trained token."""

    segment: Segment
    sampled: list[float]
    advantages: list[float]
    lags: list[int]
    """The steps that have been taken since it was sampled."""
    imitated: bool = False
    """Whether it is learned by likelihood. It was then not sampled, and its advantages are the tokens' weights."""

    @classmethod
    def to_imitate(cls, segment: Segment, weights: list[float]) -> "TrainingSample":
        return cls(segment, [0.0] * len(weights), weights, [0] * len(weights), imitated=True)


def examples_of(group: Group, estimator: Estimator, step: int) -> list[TrainingSample]:
    """Empty for a flat group: one in which every advantage is zero."""
    advantages = estimator(group) if len(group) > 1 else []
    if not any(map(any, advantages)):
        return []
    examples = []
    for episode, by_turn in zip(group, advantages, strict=True):
        turns = list(episode.tokens())
        for segment in segments(turns):
            own = [turns[number] for number in segment.turns]
            sampled = [logprob for turn in own for logprob in turn.logprobs]
            credit = [by_turn[number] for number in segment.turns for _ in turns[number].reply]
            lags = [step - 1 - version for turn in own for version in turn.versions or [step - 1] * len(turn.reply)]
            examples.append(TrainingSample(segment, sampled, credit, lags))
    return examples


@dataclass(frozen=True)
class Objective:
    """The GRPO, KL and imitation losses of a policy."""

    policy: Policy
    settings: GrpoSettings
    reference: Weights | None
    """The adapter that the KL is from."""

    def backward(self, examples: Sequence[TrainingSample], scale: float) -> dict[str, float]:
        """Leaves the gradient of the tokens' summed loss times `scale`, and returns sums for the metrics."""
        sequences = [example.segment for example in examples]
        return within_memory(self.policy, sequences, partial(self._backward, examples=examples, scale=scale))

    def _backward(self, parts: list[Chunk], examples: Sequence[TrainingSample], scale: float) -> dict[str, float]:
        policy, settings, reference = self.policy, self.settings, None
        sums: dict[str, float] = {"packed_tokens": sum(piece.pack.ids.size for part in parts for piece in part.walk())}
        rows = [torch.tensor([e.sampled, e.advantages, e.lags, [e.imitated] * len(e.lags)]) for e in examples]
        columns = torch.cat(rows or [torch.zeros(4, 0)], dim=1)
        if self.reference is not None:
            with torch.no_grad(), policy.using(self.reference):
                reference = logprobs_of(policy, parts, settings.temperature)

        def loss_of(entries: Ints, logprobs: torch.Tensor) -> torch.Tensor:
            index = torch.as_tensor(entries)
            imitated = columns[3, index] == 1
            likelihoods, weights = logprobs[imitated], columns[1, index[imitated]].to(policy.device)
            index, logprobs = index[~imitated], logprobs[~imitated]
            sampled, advantages, lags = columns[:3, index].to(policy.device)
            loss, clipped = clipped_loss(logprobs, sampled, advantages, settings.clip_low, settings.clip_high)
            gap = (logprobs - sampled).abs() * (lags == 0)
            measured = {"clipped": clipped, "sampler_gap": gap, "fresh_tokens": lags == 0, "lag": lags}
            if reference is not None:
                measured["kl"] = kl_estimate(logprobs, sampled, reference[index])
                loss = loss + settings.kl * measured["kl"]
            if stale := settings.asynchronous:
                measured["staleness_weight"] = staleness_weight(lags, stale.fresh, stale.oldest, stale.decay)
                loss = loss * measured["staleness_weight"]
            for name, values in (measured | {"imitation_loss": -likelihoods}).items():
                sums[name] = sums.get(name, 0) + values.sum().item()
            return (loss.sum() - (weights * likelihoods).sum()) * scale

        run(policy, parts, settings.temperature, loss_of)
        return sums
