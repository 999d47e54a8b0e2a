"""Picks the sampler for a policy."""

from localrl.models.policy import Policy
from localrl.sampling.plain import PlainSampler
from localrl.sampling.protocol import Sampler
from localrl.sampling.shared import SharedSampler


def new_sampler(policy: Policy) -> Sampler:
    """A sampler with an empty cache, good until the adapter next changes."""
    return SharedSampler(policy) if policy.shares_prefixes else PlainSampler(policy)
