"""AdamW, with its state in 32 bits or in 8."""

from collections.abc import Sequence

import torch

STATE_BYTES = {"adamw": 8, "adamw_8bit": 2}
"""For each trained weight."""
TRAINER_NAMES = {"adamw": "adamw_torch_fused", "adamw_8bit": "adamw_bnb_8bit"}


def new_optimizer(kind: str, parameters: Sequence[torch.nn.Parameter], rate: float) -> torch.optim.Optimizer:
    if kind == "adamw":
        return torch.optim.AdamW(parameters, rate, weight_decay=0.0, fused=True)
    from bitsandbytes.optim import AdamW8bit

    optimizer: torch.optim.Optimizer = AdamW8bit(parameters, rate, weight_decay=0.0)
    return optimizer
