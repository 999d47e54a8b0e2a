"""Which device and number type the base model uses."""

import os
import shutil
import time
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


def now() -> float:
    """A clock's seconds, once the GPU has done all that it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def has_nvidia_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def missing_gpu() -> str | None:
    """Why torch has no GPU, where a driver or a CUDA build suggests that one was meant. None if the user hid them."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if not torch.version.cuda:
        return "torch is a CPU build. Install a CUDA build of torch" if has_nvidia_driver() else None
    try:
        torch.cuda.init()
        cause = ""
    except (RuntimeError, AssertionError) as error:
        cause = f" ({str(error).strip().partition('. ')[0].rstrip('.')})"
    return (
        f"torch is built for CUDA {torch.version.cuda}, and sees no GPU{cause}. If this machine has one, "
        "update its driver, or install a build of torch for the CUDA version that nvidia-smi shows"
    )


def overflow_advice(stage: str, dtype: torch.dtype) -> str:
    """float32 is never advised: it has the range of bfloat16, and an 8B model would not fit in it."""
    advice = f"Lower {stage}.learning_rate."
    if dtype == torch.float16:
        return f"{advice} If that fails, the model overflows float16, and needs bfloat16 and a GPU that has it."
    return advice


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
