"""Picks the sampler for a policy, and keeps it within memory."""

from collections.abc import Callable, Sequence
from functools import partial

from localrl.errors import RunError
from localrl.models.policy import Policy
from localrl.models.room import unless_out_of_memory
from localrl.sampling.plain import PlainSampler
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler
from localrl.sampling.shared import SharedSampler
from localrl.sampling.vllm import VllmSampler

_FEWEST_TOKENS = 128
_KINDS: dict[str, Callable[[Policy], Sampler]] = {"vllm": VllmSampler, "shared": SharedSampler, "plain": PlainSampler}


def new_sampler(policy: Policy) -> Sampler:
    return _KINDS[policy.sampler](policy)


class PolicySampler:
    """It starts with an empty cache, and is good until the adapter next changes."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._sampler: Sampler | None = None

    def sample(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        """Each reply has its own random stream, so a retry draws what the first try would have."""
        room = self._policy.room
        while True:
            live = prompts[: room.rollouts]
            if (samples := unless_out_of_memory(partial(self._sample, live, decoding))) is not None:
                return samples
            if len(live) > 1:
                room.lower_rollouts(len(live))
            elif room.tokens > _FEWEST_TOKENS:
                room.lower_tokens(len(live[0].ids))
            else:
                raise RunError(
                    f"The GPU is out of memory with one prompt of {len(live[0].ids)} tokens. "
                    "Close other programs that use it, and the run resumes. Or lower model.max_length in a new run."
                )

    def _sample(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        """A cache that failed part-way lists tokens that it does not hold, so it is kept only after a success."""
        sampler, self._sampler = self._sampler or new_sampler(self._policy), None
        samples = sampler.sample(prompts, decoding)
        self._sampler = sampler
        return samples
