"""Trains once on the longest case that a recipe allows, so that a GPU too small for it says so in the first minute."""

from functools import partial

import numpy as np
import torch

from localrl.errors import RunError
from localrl.models.batch_limits import release, unless_out_of_memory
from localrl.models.fused_lora import fused_layers
from localrl.models.logprobs import LOGIT_ROWS, token_logprobs
from localrl.models.packing import HEADROOM, Segment, pack
from localrl.models.passes import divide, run
from localrl.models.policy import Policy
from localrl.train.optimizer import STATE_BYTES


def longest_episode(policy: Policy) -> list[int]:
    """The lengths in the largest pass that no budget makes smaller: a full context, and a branch beside it."""
    length = policy.settings.max_length
    return [length, int((HEADROOM - 1) * length)] if policy.shares_prefixes else [length]


def try_longest_grpo(policy: Policy) -> None:
    case = f"an episode of {policy.settings.max_length} tokens"
    _require_fit(policy, longest_episode(policy), case, "model.max_length", as_grpo=True)


def try_longest_sft(policy: Policy, lengths: list[int]) -> None:
    """`lengths` are those of the sequences in the largest batch."""
    case = f"the largest SFT batch, of {sum(lengths)} tokens"
    _require_fit(policy, lengths, case, "sft.batch_size or model.max_length")


def _require_fit(policy: Policy, lengths: list[int], case: str, settings: str, as_grpo: bool = False) -> None:
    fits = unless_out_of_memory(partial(_train_once, policy, lengths, as_grpo))
    policy.model.zero_grad()
    release()
    if not fits:
        raise RunError(
            f"The GPU is out of memory in a trial of {case}. Close other programs that use it, "
            f"or lower {settings}. `localrl plan` shows where the memory goes."
        )


def _train_once(policy: Policy, lengths: list[int], as_grpo: bool) -> bool:
    """No weight changes, and no random number is drawn. The optimizer's state is stood in for by its size."""
    parameters = list(policy.parameters().values())
    state_bytes = sum(parameter.numel() for parameter in parameters) * STATE_BYTES[policy.settings.optimizer]
    state = torch.empty(state_bytes, dtype=torch.uint8, device=policy.device)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    sequences, budget = _filler(lengths), len(lengths) * max(lengths)
    if as_grpo:
        run(policy, divide(policy, sequences, budget), 1.0, lambda _, logprobs: logprobs.mean())
    else:
        with policy.training(), fused_layers(policy):
            token_logprobs(policy, next(pack(sequences, budget, policy.shares_prefixes))).mean().backward()
    del state
    return True


def _filler(lengths: list[int]) -> list[Segment]:
    """Sequences that share nothing, and end in a reply that fills a chunk of logits."""
    return [
        Segment(np.full(length, index % 256), np.arange(max(length - LOGIT_ROWS, 1), length), range(1))
        for index, length in enumerate(lengths)
    ]
