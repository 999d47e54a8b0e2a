"""From scored groups to a step of the optimizer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from localrl.errors import RunError
from localrl.models.policy import Policy
from localrl.models.room import unless_out_of_memory
from localrl.recipe.schema import GrpoSettings
from localrl.records import Group
from localrl.train.advantages import turn_advantages
from localrl.train.logprobs import token_logprobs
from localrl.train.loss import clipped_loss, kl_estimate
from localrl.train.optimizer import new_optimizer
from localrl.train.packing import Pack, Segment, pack, segments


@dataclass(frozen=True)
class _Example:
    segment: Segment
    sampled: list[float]
    advantages: list[float]


class Updater:
    def __init__(self, policy: Policy, settings: GrpoSettings) -> None:
        """The policy's weights at this moment become the KL reference."""
        self._policy = policy
        self._settings = settings
        self._reference = policy.weights() if settings.kl else None
        self._parameters = list(policy.parameters().values())
        assert all(parameter.dtype == torch.float32 for parameter in self._parameters)
        self._optimizer = new_optimizer(policy.settings.optimizer, self._parameters, settings.learning_rate)
        self._scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)

    def update(self, groups: Sequence[Group], step: int = 1) -> dict[str, float]:
        """Trains on a batch, and returns its metrics. `kl` and `sampler_gap` are taken before any weight moves."""
        settings, parts = self._settings, self._settings.updates_per_step
        rate = settings.learning_rate * (1 - (step - 1) / settings.steps if settings.schedule == "linear" else 1)
        self._optimizer.param_groups[0]["lr"] = rate
        totals: Counter[str] = Counter()
        metrics: dict[str, float] = {}
        for part in range(parts):
            sums = self._step(groups[part::parts])
            totals.update(sums)
            if sums["trained_tokens"]:
                first = {name: sums[name] / sums["trained_tokens"] for name in ("sampler_gap", "kl") if name in sums}
                metrics = first | metrics | {"grad_norm": sums["grad_norm"]}
        return metrics | {
            "learning_rate": rate,
            "flat_groups": totals["flat_groups"] / len(groups),
            "trained_tokens": totals["trained_tokens"],
            "packed_tokens": totals["packed_tokens"],
            "clipped": totals["clipped"] / max(totals["trained_tokens"], 1),
        }

    def accumulate(self, groups: Sequence[Group]) -> dict[str, float]:
        """Leaves the gradient of the mean loss over the groups' reply tokens, and returns sums for the metrics.

        Flat groups are not computed, but their tokens count in the mean, so skipping them changes nothing but the KL.
        """
        reply_tokens = sum(len(tokens.reply) for group in groups for episode in group for tokens in episode.tokens())
        by_group = [_examples(group, self._settings) for group in groups]
        examples = [example for group in by_group for example in group]
        counts = {
            "flat_groups": sum(not group for group in by_group),
            "trained_tokens": sum(len(example.sampled) for example in examples),
        }
        packs = self._packs(examples)
        while (sums := unless_out_of_memory(partial(self._backward, packs, examples, reply_tokens))) is None:
            self._optimizer.zero_grad()
            packs = self._smaller_packs(examples, max(packed.ids.size for packed in packs))
        return sums | counts

    def _packs(self, examples: list[_Example]) -> list[Pack]:
        return list(pack([e.segment for e in examples], self._policy.room.tokens, self._policy.shares_prefixes))

    def _smaller_packs(self, examples: list[_Example], largest: int) -> list[Pack]:
        """The loss is a sum over tokens, so the gradient is the same however they are packed."""
        self._policy.room.lower_tokens(largest)
        packs = self._packs(examples)
        if max(packed.ids.size for packed in packs) >= largest:
            raise RunError(
                f"The GPU is out of memory in a pass of {largest} tokens, which cannot be divided. Close other "
                "programs that use it, or set model.gradient_checkpointing=true, and the run resumes. "
                "Or lower model.max_length in a new run."
            )
        return packs

    def _backward(self, packs: list[Pack], examples: list[_Example], reply_tokens: int) -> dict[str, float]:
        policy, settings = self._policy, self._settings
        sums: dict[str, float] = {"packed_tokens": sum(packed.ids.size for packed in packs)}
        with policy.training():
            for packed, reference in zip(packs, self._reference_logprobs(packs), strict=True):
                logprobs = token_logprobs(policy, packed, settings.temperature)
                sampled = logprobs.new_tensor([value for i in packed.members for value in examples[i].sampled])
                advantages = logprobs.new_tensor([value for i in packed.members for value in examples[i].advantages])
                loss, clipped = clipped_loss(logprobs, sampled, advantages, settings.clip_low, settings.clip_high)
                measured = {"clipped": clipped, "sampler_gap": (logprobs - sampled).abs()}
                if reference is not None:
                    measured["kl"] = kl_estimate(logprobs, sampled, reference)
                    loss = loss + settings.kl * measured["kl"]
                self._scaler.scale(loss.sum() / reply_tokens).backward()
                for name, values in measured.items():
                    sums[name] = sums.get(name, 0) + values.sum().item()
        return sums

    def save(self, path: Path) -> None:
        # Through a file object, so that a full disk raises OSError.
        with path.open("wb") as stream:
            torch.save({"optimizer": self._optimizer.state_dict(), "scaler": self._scaler.state_dict()}, stream)

    def load(self, path: Path) -> None:
        state = torch.load(path, map_location="cpu", weights_only=True)
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _reference_logprobs(self, packs: list[Pack]) -> Sequence[torch.Tensor | None]:
        if self._reference is None:
            return [None] * len(packs)
        with torch.no_grad(), self._policy.using(self._reference):
            return [token_logprobs(self._policy, packed, self._settings.temperature) for packed in packs]

    def _step(self, groups: Sequence[Group]) -> dict[str, float]:
        """One optimizer step. If float16 overflows, the rollouts are too dear to skip: it retries at a lower scale."""
        while (sums := self.accumulate(groups))["trained_tokens"]:
            self._scaler.unscale_(self._optimizer)
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._settings.max_grad_norm)
            if not norm.isfinite() and self._scaler.get_scale() <= 1:
                raise RunError("The gradient is not finite. Lower grpo.learning_rate, or set model.precision=float32.")
            self._scaler.step(self._optimizer)  # It does nothing after an overflow.
            self._scaler.update()
            self._optimizer.zero_grad()
            if norm.isfinite():
                return sums | {"grad_norm": float(norm)}
        return sums


def _examples(group: Group, settings: GrpoSettings) -> list[_Example]:
    """Empty for a flat group."""
    advantages = turn_advantages(group, settings) if len(group) > 1 else []
    if not any(map(any, advantages)):
        return []
    examples = []
    for episode, by_turn in zip(group, advantages, strict=True):
        turns = list(episode.tokens())
        for segment in segments(turns):
            sampled = [logprob for turn in segment.turns for logprob in turns[turn].logprobs]
            examples.append(_Example(segment, sampled, [by_turn[t] for t in segment.turns for _ in turns[t].reply]))
    return examples
