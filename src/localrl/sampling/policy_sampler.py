"""Picks the sampler for a policy, and keeps it within memory."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

from localrl.errors import RunError
from localrl.models.batch_limits import unless_out_of_memory
from localrl.models.frozen import frozen
from localrl.models.policy import Policy, Weights
from localrl.sampling.plain import PlainSampler
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler
from localrl.sampling.shared import SharedSampler
from localrl.sampling.vllm import VllmSampler

_FEWEST_TOKENS = 128


class PolicySampler(Sampler):
    """Samples the policy with its best sampler, within memory. After the adapter changes, call `follow`."""

    def __init__(self, policy: Policy, version: int | None = None, beside_training: bool = False) -> None:
        """The plain sampler is what the others fall back to, so it takes the policy itself where it can."""
        self.continuous = policy.sampler == "shared"
        self._freezes = self.continuous or beside_training
        self._policy = policy
        self._kinds: dict[str, Callable[[Policy, int | None], Sampler]] = {
            "vllm": VllmSampler,
            "shared": partial(SharedSampler, beside_training=beside_training),
            "plain": PlainSampler,
        }
        self._sampler: Sampler | None = None
        self._under_way: set[Prompt] = set()
        self.follow(version)
        self._in_use = self._newest

    def follow(self, version: int | None) -> None:
        """The trainer's thread may call it while another is sampling."""
        self._newest = frozen(self._policy) if self._freezes else self._policy, version

    def close(self) -> None:
        self._sampler = None

    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample | None]:
        """Each reply has its own random stream, so a retry draws what the first try would have."""
        limits = self._policy.limits
        while True:
            live = sorted(prompts, key=lambda prompt: prompt not in self._under_way)[: limits.rollouts]
            live = live if len(live) < len(prompts) else list(prompts)
            if (samples := unless_out_of_memory(partial(self._advance, live, decoding))) is not None:
                answers = dict(zip(live, samples, strict=True))
                self._under_way = {prompt for prompt in live if answers[prompt] is None}
                return [answers.get(prompt) for prompt in prompts]
            limits.pool_share /= 2
            if len(live) > 1:
                limits.lower_rollouts(len(live))
            elif limits.tokens > _FEWEST_TOKENS:
                limits.lower_tokens(len(live[0].ids))
            else:
                raise RunError(
                    f"The GPU is out of memory with one prompt of {len(live[0].ids)} tokens. "
                    "Close other programs that use it, and the run resumes. Or lower model.max_length in a new run."
                )

    def _advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> Sequence[Sample | None]:
        """A cache that failed part-way lists tokens that it does not hold, so it is kept only after a success."""
        sampler, self._sampler = self._sampler, None
        before, self._in_use = self._in_use, self._newest
        if isinstance(sampler, SharedSampler) and before is not self._in_use:
            sampler.adopt(*self._in_use)
        elif sampler is None or before is not self._in_use:
            sampler = self._kinds[self._policy.sampler](*self._in_use)
        samples = sampler.advance(prompts, decoding)
        self._sampler = sampler
        return samples


class OtherAdapterSampler(Sampler):
    """Samples the policy's base under other adapter weights, or under none. The policy is as it was after each call."""

    def __init__(self, policy: Policy, weights: Weights | None) -> None:
        self.continuous = policy.sampler == "shared"
        self._switched = partial(policy.switched, weights)
        with self._switched():
            self._sampler = PolicySampler(policy)

    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample | None]:
        with nullcontext() if self.continuous else self._switched():  # A continuous sampler has a frozen copy.
            return self._sampler.advance(prompts, decoding)
