"""The GRPO objective, token by token. Every tensor here has one entry for each trained token."""

import torch


def clipped_loss(
    logprobs: torch.Tensor, sampled: torch.Tensor, advantages: torch.Tensor, clip_low: float, clip_high: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, against the log-probs recorded at sampling, and where clipping stopped the gradient."""
    ratio = torch.exp(logprobs - sampled)
    free, clipped = ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
    return -torch.minimum(free, clipped), clipped < free


def kl_estimate(logprobs: torch.Tensor, sampled: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Schulman's k3 estimate of KL(policy || reference). Only with the ratio is its gradient that of the KL too."""
    gap = reference - logprobs
    return (torch.expm1(gap) - gap) * torch.exp(logprobs - sampled)


def staleness_weight(lags: torch.Tensor, fresh: int, oldest: int, decay: float) -> torch.Tensor:
    """1 for a token that is at most `fresh` steps old, then falling, and 0 for one older than `oldest`."""
    return torch.exp(-decay * (lags - fresh).clamp(min=0)) * (lags <= oldest)
