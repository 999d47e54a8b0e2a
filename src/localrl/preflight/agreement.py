"""Checks that a sampler's log-probs match the trainer's, before and after the adapter changes."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

from localrl.errors import RunError
from localrl.models.devices import ROUNDING
from localrl.models.logprobs import token_logprobs
from localrl.models.packing import Segment, pack, segments
from localrl.models.policy import Policy, Weights
from localrl.recipe.endpoints import ServerSettings
from localrl.records import Tokens
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.protocol import Decoding, Prompt, complete
from localrl.sampling.remote import RemoteSampler

_TEMPERATURE = 0.8
"""Not at 1, where log-probs taken before the temperature would pass."""
_REPLY_TOKENS = {True: 8, False: 24}
"""In float32 and otherwise, where a fault has to stand out from rounding."""
_WRONG_SCALES = (2.0, 0.5)
_CLEARLY_CLOSER = 0.8
"""A wrong scale is blamed only if it leaves less than this share of the gap."""


def nudged(weights: Weights) -> Weights:
    """A new adapter adds nothing, so a path that ignored it would pass."""
    generator = torch.Generator().manual_seed(0)
    return {name: w + 0.01 * torch.randn(w.shape, generator=generator) for name, w in weights.items()}


def require_sampler(policy: Policy, probe: list[int], server: ServerSettings | None) -> None:
    """Checks a server, or else the copy of the policy that samples beside training."""
    if server and (obstacle := sampler_obstacle(policy, probe, partial(RemoteSampler, policy, server))):
        raise RunError(
            f"In the check of {server.base_url}, {obstacle}. It must serve {policy.settings.name} with the same "
            "quantization, and be started with --logprobs-mode processed_logprobs."
        )
    if not server and (obstacle := sampler_obstacle(policy, probe, partial(PolicySampler, policy, None, True))):
        raise RunError(f"In the start-up check, {obstacle}. Set grpo.asynchronous=null.")


def sampler_obstacle(
    policy: Policy, probe: list[int], new_sampler: Callable[[], PolicySampler | RemoteSampler] | None = None
) -> str | None:
    """The prompts stay the same, so that a cache from before the change would be used."""
    prompts = [probe * 2, probe + probe[::-1], probe[: len(probe) // 2]]
    new_sampler = new_sampler or partial(PolicySampler, policy)
    old, length = policy.weights(), _REPLY_TOKENS[policy.dtype == torch.float32]
    sequences, sampled = _sample(new_sampler(), prompts, length)
    gaps = [_gap(policy, sequences, sampled)]
    if old:
        new = nudged(old)
        with policy.using(new):
            sequences, sampled = _sample(new_sampler(), prompts, length)
            if not all(torch.equal(weight, new[name]) for name, weight in policy.weights().items()):
                return "the sampler alters the adapter"
            gaps.append(_gap(policy, sequences, sampled))
        # In 16 bits, rounding can explain as large a gap as the change does. But it does not favour the old weights.
        if _gap(policy, sequences, sampled) < gaps[-1]:
            return "the sampler does not follow the adapter"
        # Nor does it favour another scale. A gap that is too small to hide one needs no such test.
        for scale in _WRONG_SCALES if gaps[-1] > ROUNDING[torch.float32] else ():
            with policy.using({name: w * scale if ".lora_B" in name else w for name, w in new.items()}):
                if _gap(policy, sequences, sampled) < _CLEARLY_CLOSER * gaps[-1]:
                    return f"the sampler applies the adapter at about {scale:g} times its strength"
    if wrong := [gap for gap in gaps if not gap <= policy.rounding]:
        return f"the sampler's log-probs are off by {wrong[0]:.2g}"
    return None


def _sample(
    sampler: PolicySampler | RemoteSampler, prompts: list[list[int]], length: int
) -> tuple[list[Segment], list[float]]:
    decoding = Decoding(_TEMPERATURE, length, frozenset())
    with closing(sampler):
        samples = complete(sampler, [Prompt(ids, seed) for seed, ids in enumerate(prompts)], decoding)
    sequences = [segments([Tokens(0, ids, sample.ids)])[0] for ids, sample in zip(prompts, samples, strict=True)]
    return sequences, [logprob for sample in samples for logprob in sample.logprobs]


@torch.no_grad()
def _gap(policy: Policy, sequences: list[Segment], sampled: list[float]) -> float:
    """The trainer reads each sequence alone, with no mask and no padding."""
    with policy.training():
        packs = (next(pack([sequence], 1, share=False)) for sequence in sequences)
        trained = torch.cat([token_logprobs(policy, packed, _TEMPERATURE) for packed in packs])
    return (trained - trained.new_tensor(sampled)).abs().mean().item()
