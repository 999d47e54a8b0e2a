"""How many tokens the KV pool holds. The sampler and the memory plan both ask here."""

import math

import psutil
import torch

from localrl.models.batch_limits import release
from localrl.models.policy import Policy

HEADROOM = 0.1
"""The share of the pool that admitting an episode must leave free, so that the running ones can grow."""
CUDA_CONTEXT_BYTES = 2**30
"""With its kernels and their workspaces."""
_WORKSPACE_BYTES = 2**31
"""For the activations and logits of a pass."""
_SHARE_ALONE, _SHARE_BESIDE_TRAINING = 0.8, 0.2


def pool_tokens(needed: float, longest: int, token_bytes: int, free_bytes: float, beside_training: bool) -> int:
    """Room for `needed` tokens if memory allows, and else for a share of what is free, but for `longest` at least."""
    share = _SHARE_BESIDE_TRAINING if beside_training else _SHARE_ALONE
    affordable = max(share * (free_bytes - _WORKSPACE_BYTES) / token_bytes, longest)
    return math.ceil(min(needed / (1 - HEADROOM), affordable))


def pool_tokens_now(policy: Policy, beside_training: bool) -> int:
    config = policy.decoder.config
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    keys = width * config.num_attention_heads // policy.heads_a_key
    token_bytes = config.num_hidden_layers * 2 * keys * policy.dtype.itemsize
    needed = policy.limits.cached_tokens or math.inf
    usual = pool_tokens(needed, policy.settings.max_length, token_bytes, free_bytes(policy), beside_training)
    return math.ceil(policy.limits.pool_share * usual)


def free_bytes(policy: Policy) -> float:
    if policy.device.type != "cuda":
        return float(psutil.virtual_memory().available)
    release()  # An earlier pool may be held by a reference cycle, such as a caught exception's.
    free, total = torch.cuda.mem_get_info(policy.device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(policy.device)
    if stated := policy.settings.memory_gib:
        allowed = min(allowed, stated * 2**30 - CUDA_CONTEXT_BYTES)
    return min(free, allowed - torch.cuda.memory_reserved(policy.device))
