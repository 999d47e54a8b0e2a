"""From scored groups to a step of the optimizer."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from localrl.models.policy import Policy
from localrl.recipe.grpo import GrpoSettings
from localrl.records import Group
from localrl.train.grpo.advantages import load_estimator
from localrl.train.grpo.distributed import ProcessGroup
from localrl.train.grpo.gradient import Objective, TrainingSample, examples_of
from localrl.train.optimizer import AdapterOptimizer

Wins = Sequence[list[TrainingSample]]
"""For each group, the examples to imitate beside it."""


class Updater:
    """Turns scored groups into optimizer steps."""

    def __init__(self, policy: Policy, settings: GrpoSettings, processes: ProcessGroup | None = None) -> None:
        """The policy's weights at this moment become the KL reference."""
        self._settings = settings
        self._processes = processes
        self._estimator = load_estimator(settings)
        self._objective = Objective(policy, settings, policy.weights() if settings.kl else None)
        self.optimizer = AdapterOptimizer(policy, settings.max_grad_norm, "grpo")

    def update(self, groups: Sequence[Group], step: int = 1, wins: Wins = ()) -> dict[str, float]:
        """Trains on a batch, and returns its metrics. `kl` and `sampler_gap` are taken before any weight moves."""
        settings, parts = self._settings, self._settings.updates_per_step
        rate = settings.learning_rate * (1 - (step - 1) / settings.steps if settings.schedule == "linear" else 1)
        rate *= min(step / (settings.warmup_steps + 1), 1)
        self.optimizer.set_rate(rate, settings.weight_decay)
        totals: Counter[str] = Counter()
        metrics: dict[str, float] = {}
        for part in range(parts):
            sums = self._step(groups[part::parts], step, wins[part::parts])
            totals.update(sums)
            if "grad_norm" in sums:
                counts = {"sampler_gap": sums["fresh_tokens"], "kl": sums["trained_tokens"]}
                first = {name: sums[name] / count for name, count in counts.items() if name in sums and count}
                metrics = (metrics or first) | {"grad_norm": sums["grad_norm"]}
        if totals["imitated_tokens"]:
            metrics["imitation_loss"] = totals["imitation_loss"] / totals["imitated_tokens"]
        means = ("clipped", "lag", "staleness_weight") if settings.asynchronous else ("clipped",)
        return metrics | {
            "learning_rate": rate,
            "flat_groups": totals["flat_groups"] / len(groups),
            "trained_tokens": totals["trained_tokens"],
            "imitated_tokens": totals["imitated_tokens"],
            "packed_tokens": totals["packed_tokens"],
            **{name: totals[name] / max(totals["trained_tokens"], 1) for name in means},
        }

    def accumulate(self, groups: Sequence[Group], step: int = 1, wins: Wins = ()) -> dict[str, float]:
        """Leaves the gradient of the mean loss over the groups' reply tokens, and returns sums for the metrics.

        Flat groups are not computed, but their tokens count in the mean, so skipping them changes nothing but the KL.
        """
        reply_tokens = sum(len(tokens.reply) for group in groups for episode in group for tokens in episode.tokens())
        by_group = [examples_of(group, self._estimator, step) for group in groups]
        counts: dict[str, float] = {
            "flat_groups": sum(not group for group in by_group),
            "trained_tokens": sum(len(example.sampled) for group in by_group for example in group),
            "imitated_tokens": sum(len(example.sampled) for group in wins for example in group),
        }
        by_group = [own + imitated for own, imitated in zip_longest(by_group, wins, fillvalue=list[TrainingSample]())]
        if not (examples := [example for group in by_group for example in group]):
            return counts
        scale = self.optimizer.scale() / reply_tokens
        if self._processes:
            return counts | self._processes.backward(self._objective, by_group, scale)
        return counts | self._objective.backward(examples, scale)

    def _step(self, groups: Sequence[Group], step: int, wins: Wins) -> dict[str, float]:
        """If float16 overflows, it retries at a lower scale, as rollouts cost too much to skip."""
        while (sums := self.accumulate(groups, step, wins))["trained_tokens"] or sums["imitated_tokens"]:
            if (norm := self.optimizer.step()) is not None:
                return sums | {"grad_norm": norm}
        return sums
