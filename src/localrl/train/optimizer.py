"""AdamW, with its state in 32 bits or in 8."""

from pathlib import Path

import torch

from localrl.errors import RunError
from localrl.models.devices import overflow_advice
from localrl.models.policy import Policy

STATE_BYTES = {"adamw": 8, "adamw_8bit": 2}
"""For each trained weight."""
TRAINER_NAMES = {"adamw": "adamw_torch_fused", "adamw_8bit": "adamw_bnb_8bit"}


class AdapterOptimizer:
    """The adapter's optimizer, with clipping, and with loss scaling in float16."""

    def __init__(self, policy: Policy, max_norm: float, stage: str) -> None:
        self.policy = policy
        self._parameters = list(policy.parameters().values())
        assert all(parameter.dtype == torch.float32 for parameter in self._parameters)
        if policy.settings.optimizer == "adamw":
            self._optimizer = torch.optim.AdamW(self._parameters, 0.0, weight_decay=0.0, fused=True)
        else:
            from bitsandbytes.optim import AdamW8bit

            self._optimizer = AdamW8bit(self._parameters, 0.0, weight_decay=0.0)
        self._scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
        self._max_norm, self._stage = max_norm, stage

    def set_rate(self, rate: float, weight_decay: float = 0.0) -> None:
        self._optimizer.param_groups[0].update(lr=rate, weight_decay=weight_decay)

    def scale(self) -> float:
        """What the loss is to be multiplied by."""
        return self._scaler.scale(torch.ones((), device=self.policy.device)).item()

    def step(self) -> float | None:
        """Returns the gradient's norm. After an overflow it returns None, and has only lowered the scale."""
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._max_norm)
        if not norm.isfinite() and self._scaler.get_scale() <= 1:
            raise RunError(f"The gradient is not finite. {overflow_advice(self._stage, self.policy.dtype)}")
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return float(norm) if norm.isfinite() else None

    def save(self, path: Path) -> None:
        # Through a file object, so that a full disk raises OSError.
        with path.open("wb") as stream:
            torch.save({"optimizer": self._optimizer.state_dict(), "scaler": self._scaler.state_dict()}, stream)

    def load(self, path: Path) -> None:
        state = torch.load(path, map_location="cpu", weights_only=True)
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
