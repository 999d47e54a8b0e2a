"""Gives each process of a launch one card. It must come before any library has started CUDA."""

import os
from functools import cache

import torch

from localrl.errors import InputError


@cache
def take_own_gpu() -> None:
    count, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if count > local:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local] if visible else str(local)
    elif count:
        raise InputError(f"There are {count} cards, and more processes. Lower --num_processes.")
