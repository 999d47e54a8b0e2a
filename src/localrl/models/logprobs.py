"""The log-probs of a pack's trained tokens, without ever holding the logits of the whole pack."""

from dataclasses import replace

import torch
from torch.utils.checkpoint import checkpoint

from localrl.models.packing import Ints, Pack
from localrl.models.policy import Policy
from localrl.models.tree_attention import TreeAttention

LOGIT_ROWS = 256
NO_BAN = -1


def model_inputs(pack: Pack, device: torch.device) -> dict[str, torch.Tensor]:
    inputs = {"input_ids": torch.as_tensor(pack.ids, device=device)}
    inputs["position_ids"] = torch.as_tensor(pack.positions, device=device)
    if pack.subtree_ends is not None:
        index = torch.arange(len(pack.subtree_ends), device=device)
        ends = torch.as_tensor(pack.subtree_ends, device=device)
        # Boolean, which SDPA reads as "may attend". Eager attention would add it instead.
        inputs["attention_mask"] = ((index <= index[:, None]) & (index[:, None] < ends))[None, None]
    return inputs


def token_logprobs(
    policy: Policy, pack: Pack, temperature: float = 1.0, tree: TreeAttention | None = None, banned: Ints | None = None
) -> torch.Tensor:
    """[targets]. A place that predicts for several rollouts has its logits computed once.

    `banned` is [targets, any]: tokens that could not have been chosen in each one's place, or `NO_BAN`.
    """
    places, rows = torch.as_tensor(pack.sources, device=policy.device).unique(return_inverse=True)
    targets = torch.as_tensor(pack.targets, device=policy.device)
    if tree:
        hidden = policy.hidden(**model_inputs(replace(pack, subtree_ends=None), policy.device), localrl_tree=tree)
    else:
        hidden = policy.hidden(**model_inputs(pack, policy.device))
    hidden = hidden.flatten(0, 1)[places]

    bans = None if banned is None else torch.as_tensor(banned, device=policy.device)

    def pick(states: torch.Tensor, inside: torch.Tensor) -> torch.Tensor:
        logprobs, row = torch.log_softmax(policy.logits(states) / temperature, dim=-1), rows[inside] % LOGIT_ROWS
        picked = logprobs[row, targets[inside]]
        return picked if bans is None else picked - _log_allowed(logprobs, row, bans[inside])

    result = torch.zeros(len(targets), device=policy.device)
    for number, states in enumerate(hidden.split(LOGIT_ROWS) if len(places) else ()):
        inside = rows // LOGIT_ROWS == number
        result[inside] = checkpoint(pick, states, inside, use_reentrant=False)
    return result


def _log_allowed(logprobs: torch.Tensor, rows: torch.Tensor, banned: torch.Tensor) -> torch.Tensor:
    """It sums what is left, as 1 less a banned token's probability could round to 0."""
    result = torch.zeros(len(rows), device=logprobs.device)
    for some in (banned != NO_BAN).any(dim=1).nonzero().flatten().split(LOGIT_ROWS):
        left, (target, column) = logprobs[rows[some]], (banned[some] != NO_BAN).nonzero(as_tuple=True)
        left[target, banned[some][target, column]] = -torch.inf
        result[some] = left.logsumexp(dim=-1)
    return result
