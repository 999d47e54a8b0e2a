"""Chooses the back end, and refuses a machine that lacks what the run needs.

Unsloth cannot be taken out of a process again, and a failed kernel can end one. So each is tried in a new one.
"""

import sys
from importlib.util import find_spec

import torch

from localrl import console
from localrl.errors import InputError, RunError
from localrl.isolation import isolated
from localrl.models.devices import missing_gpu, pick_device, pick_dtype
from localrl.models.source import fetch_weights, open_text_config, sharing_obstacle
from localrl.models.streamed import parameter_count, text_config
from localrl.recipe.model import Backend, ModelSettings
from localrl.recipe.schema import Recipe

TRIAL_MINUTES = 30
"""So that a hung engine does not cost the night."""
_LARGE_MODEL = 10**9
"""The parameters from which training on a CPU takes weeks."""
_PACKAGES = {"transformers": (), "unsloth": ("unsloth",), "vllm": ("unsloth", "vllm", "vllm_bnb_plugin")}


def choose_backend(recipe: Recipe) -> Backend:
    settings = recipe.model
    require_backend(settings)
    backend = _default(recipe) if settings.backend == "auto" else settings.backend
    if backend == "transformers":
        return backend
    from localrl.preflight.trial import trial  # With TRL's own trainer, before Unsloth can replace it.

    fetch_weights(settings.name)
    console.say(f"Trying the {backend} back end, in a process of its own.")
    try:
        isolated(trial, settings, backend, recipe.grpo is not None, quiet=True, minutes=TRIAL_MINUTES)
    except RunError as failure:  # If the input is at fault, transformers will say so too.
        if settings.backend == backend:
            raise RunError(f"The {backend} back end failed. {failure}\nSet model.backend to auto.") from None
        console.warn(f"Falling back to transformers, as the {backend} back end failed. {failure}")
        return "transformers"
    return backend


def require_backend(settings: ModelSettings) -> None:
    if settings.backend != "auto" and (reason := absence(settings.backend, settings.precision)):
        raise InputError(f"model.backend is {settings.backend}, but {reason}.")


def require_gpu_if_large(settings: ModelSettings) -> None:
    if (cause := missing_gpu()) and parameter_count(text_config(settings.name)) >= _LARGE_MODEL:
        raise RunError(
            f"{settings.name} needs a GPU to train, but {cause}. "
            "To train on the CPU all the same, set CUDA_VISIBLE_DEVICES to an empty string."
        )


def absence(backend: Backend, precision: str = "auto") -> str | None:
    """Why a back end cannot be used here. It imports none of them."""
    if backend == "vllm" and pick_device().type != "cuda":
        return "it needs a GPU"
    if missing := [name for name in _PACKAGES[backend] if not find_spec(name)]:
        return f"{missing[0]} is not installed. It comes with localrl's {backend} extra"
    if backend == "vllm" and pick_dtype(precision, pick_device()) == torch.float32:
        return "in float32, vLLM would scale the trainer's own adapter in place"
    if backend == "vllm" and "unsloth" in sys.modules:  # Standby is set up on import, and allows one engine.
        return "it needs a new process, as this one has imported Unsloth already"
    return None


def _default(recipe: Recipe) -> Backend:
    """Whatever samples takes localrl's own sampler, which is tested without a GPU. That leaves Unsloth SFT alone.

    With an environment, even SFT samples, to validate. On a CPU, Unsloth is plain transformers.
    """
    samples = recipe.env or recipe.distill or recipe.grpo
    if samples or not recipe.sft or pick_device().type != "cuda" or absence("unsloth"):
        return "transformers"
    model = recipe.model
    is_unusual = model.chat_template or sharing_obstacle(open_text_config(model.name), model.max_length)
    return "transformers" if is_unusual else "unsloth"
