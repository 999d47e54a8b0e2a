"""Which device and number type the base model uses."""

import os
from functools import cache

import torch

from localrl.errors import InputError

ROUNDING = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
"""The largest mean gap in log-probs that rounding explains."""


@cache
def take_own_gpu() -> None:
    """Gives each process of a launch one GPU. It must come before any library has started CUDA."""
    count, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if count > local:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local] if visible else str(local)
    elif count:
        raise InputError(f"There are {count} GPUs, and more processes. Lower --num_processes.")


def pick_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def pick_dtype(setting: str, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        if setting == "float16":
            raise InputError("model.precision=float16 needs a GPU. On a CPU, use float32 or bfloat16.")
        features = torch.cpu.get_capabilities()
        best = torch.bfloat16 if features.get("avx512_bf16") or features.get("amx_bf16") else torch.float32
    else:
        # Not torch.cuda.is_bf16_supported(), which counts emulation and so says yes on a T4.
        best = torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
        if setting == "bfloat16" and best != torch.bfloat16:
            raise InputError("This GPU has no bfloat16. Set model.precision to auto or float16.")
    return best if setting == "auto" else getattr(torch, setting)
