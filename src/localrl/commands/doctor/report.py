"""Describes the machine, and tries each back end in a process of its own, so that a crash is a finding."""

import os
import platform
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import psutil
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from localrl import console
from localrl.commands.doctor.tiny import exercise
from localrl.errors import RunError
from localrl.export.converter import is_fetched
from localrl.files import free_bytes
from localrl.isolation import isolated
from localrl.models.devices import has_nvidia_driver, missing_gpu, pick_device, pick_dtype
from localrl.preflight.backends import TRIAL_MINUTES, absence
from localrl.recipe.model import Backend
from localrl.runs.summary import versions

_GIB = 2**30
_OFFLINE = {"HF_HUB_OFFLINE": "1"}


def examine() -> dict[str, Any]:
    builds, notes = _builds()
    machine, cause = _machine(), missing_gpu()
    if unusable := bool(cause) and has_nvidia_driver():
        machine["card"] = f"failed: there is an NVIDIA driver, but {cause}."
    elif cause:
        notes.append(f"There is no NVIDIA driver, and a large model will not be trained: {cause}.")
    backends = {backend: _try(backend, builds) for backend in get_args(Backend)}
    ok = not unusable and all(entry["status"] != "failed" for entry in backends.values())
    return {"ok": ok, "machine": machine, "versions": versions(), "backends": backends, "notes": notes}


def _try(backend: Backend, builds: list[str]) -> dict[str, str]:
    if reason := absence(backend):
        return {"status": "absent", "detail": reason}
    console.say(f"Trying the {backend} back end.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            detail = isolated(
                exercise, backend, builds, Path(folder), quiet=True, minutes=TRIAL_MINUTES, variables=_OFFLINE
            )
        except RunError as error:
            return {"status": "failed", "detail": str(error).replace(str(Path.home()), "~")}
    return {"status": "ok", "detail": detail}


def _builds() -> tuple[list[str], list[str]]:
    """Those that can be made here, and why the others cannot."""
    builds = ["merged", "fp8"]
    if not find_spec("llama_cpp"):
        return builds, ["GGUF is untried, as the gguf extra is not installed."]
    if not is_fetched():
        return builds, ["GGUF is untried, as llama.cpp's converter is fetched by the first run that needs it."]
    if not shutil.which("ollama"):
        return [*builds, "q8_0"], ["Ollama is untried, as it is not on the PATH."]
    return [*builds, "q8_0", "ollama"], []


def _machine() -> dict[str, str]:
    memory, device = psutil.virtual_memory(), pick_device()
    here, for_models = (free_bytes(path) / 1e9 for path in (Path.cwd(), Path(HF_HUB_CACHE)))
    return {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "cpu": f"{os.cpu_count()} threads, {torch.backends.cpu.get_cpu_capability()}",
        "memory": f"{memory.available / _GIB:.1f} of {memory.total / _GIB:.1f} GiB free",
        "card": _gpu(device) if device.type == "cuda" else "none",
        "precision": str(pick_dtype("auto", device)).removeprefix("torch."),
        "disk": f"{here:.0f} GB free here, {for_models:.0f} GB for models",
    }


def _gpu(device: torch.device) -> str:
    free, total = torch.cuda.mem_get_info(device)
    capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
    memory = f"{free / _GIB:.1f} of {total / _GIB:.1f} GiB free"
    return f"{torch.cuda.get_device_name(device)}, capability {capability}, {memory}, CUDA {torch.version.cuda}"
