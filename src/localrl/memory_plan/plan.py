"""Compares a recipe's memory needs with a GPU, or with the machine that a run is on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from localrl import console
from localrl.errors import InputError
from localrl.export.plan import working_bits
from localrl.export.presets import load_presets
from localrl.memory_plan.advice import advise, changed, sft_stages
from localrl.memory_plan.shape import Shape, read_shape
from localrl.memory_plan.tensors import Parts, Tensors
from localrl.models.batch_limits import release
from localrl.models.devices import pick_device, pick_dtype
from localrl.recipe.model import ModelSettings
from localrl.recipe.schema import Recipe
from localrl.recipe.stages import NO_TRAINING
from localrl.runs.checkpoints import KEPT
from localrl.sampling.pool_size import CUDA_CONTEXT_BYTES
from localrl.train.optimizer import STATE_BYTES

GIB = 2**30
_USUAL_GPU_GIB = 24
_FRAGMENTATION = 0.1
"""Of all but the weights and a KV pool, which are laid out once."""
_SMALLEST = {"agent.parallel": 1, "model.token_budget": 128}


@dataclass(frozen=True)
class _Machine:
    gib: float
    itemsize: int
    description: str


def plan_recipe(recipe: Recipe, vram: float | None) -> dict[str, Any]:
    """For a GPU of `vram` GiB, or this machine's GPU, or else a usual one."""
    if vram is not None and not 0 < vram < math.inf:
        raise InputError(f"--vram must be a number of GiB above 0, not {vram:g}.")
    if vram is None and pick_device().type == "cuda":
        machine = _this_machine(recipe.model)
    else:
        gib = vram or recipe.model.memory_gib or _USUAL_GPU_GIB
        machine = _Machine(gib, 4 if recipe.model.precision == "float32" else 2, f"a GPU with {gib:g} GiB")
    return _Planner(recipe, machine).plan()


def require_memory(recipe: Recipe, stages: Sequence[str]) -> None:
    """Refuses only what cannot fit. Rollouts and packs shrink by themselves, and SFT's real batches are tried."""
    recipe = recipe.model_copy(update={stage: None for stage in (*NO_TRAINING, "export") if stage not in stages})
    planner = _Planner(recipe, _this_machine(recipe.model))
    plan = planner.plan()
    line = f"Planned peak: {plan['peak_gib']:.1f} GiB, on {plan['machine']}."
    if plan["fits"]:
        console.say(line)
    elif planner.fits(changed(recipe, _SMALLEST | {f"{stage}.batch_size": 1 for stage in sft_stages(recipe)})):
        console.warn(f"{line} That peak needs every episode to fill the context. {advice_sentence(plan)}")
    else:
        raise InputError(
            f"{line} {advice_sentence(plan)}\nClosing other programs may be enough. A run that has begun needs a new "
            "--out for a setting that changes what is learned. To try it all the same, raise model.memory_gib."
        )


def advice_sentence(plan: dict[str, Any]) -> str:
    if plan["advice"] is None:
        return "No setting makes it fit: it needs a smaller model."
    return f"It would fit with: {' '.join(plan['advice'])}"


def _this_machine(settings: ModelSettings) -> _Machine:
    device, stated = pick_device(), settings.memory_gib
    if device.type == "cuda":
        release()
        # Asking has made this process's CUDA context, which the plan counts too. The margin is the wider for it.
        name, free = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[0]
    else:
        name, free = "the CPU", psutil.virtual_memory().available
    gib = stated or free / GIB
    itemsize = pick_dtype(settings.precision, device).itemsize
    return _Machine(gib, itemsize, f"{name}, with {gib:.1f} GiB {'by model.memory_gib' if stated else 'free'}")


class _Planner:
    def __init__(self, recipe: Recipe, machine: _Machine) -> None:
        self._recipe = recipe
        self._machine = machine
        self._shape = read_shape(recipe.model)
        self._teacher = read_shape(recipe.distill.teacher_model(recipe.model)) if recipe.distill else None

    def plan(self) -> dict[str, Any]:
        recipe = self._recipe
        parts, advice = self._parts(recipe), advise(recipe, self.fits)
        if not (totals := {phase: sum(sizes.values()) for phase, sizes in parts.items()}):
            raise InputError("The recipe has no stage to plan. Add an sft, grpo, eval or export section.")
        return {
            "fits": self.fits(recipe),
            "peak_gib": round(max(totals.values()), 2),
            "parameters": self._shape.parameters,
            "parts": {phase: _rounded(sizes) for phase, sizes in parts.items()},
            "phases": _rounded(totals),
            "available_gib": round(self._machine.gib, 2),
            "machine": self._machine.description,
            "advice": None if advice is None else [f"{key}={str(value).lower()}" for key, value in advice.items()],
            "disk_gb": _rounded(_disk(recipe, self._shape, self._teacher)),
        }

    def fits(self, recipe: Recipe) -> bool:
        """The export is left out: it runs on the CPU where the GPU has no room."""
        phases = self._parts(recipe.model_copy(update={"export": None}))
        return all(sum(parts.values()) <= self._machine.gib for parts in phases.values())

    def _parts(self, recipe: Recipe) -> dict[str, Parts]:
        teacher = 0.0
        if recipe.distill and self._teacher:
            as_teacher = recipe.model_copy(update={"model": recipe.distill.teacher_model(recipe.model)})
            teacher = Tensors(as_teacher, self._teacher, self._machine.itemsize).weights()
        tensors = Tensors(recipe, self._shape, self._machine.itemsize, self._machine.gib * GIB - CUDA_CONTEXT_BYTES)
        phases = tensors.phases(teacher)
        laid_out_once = {"weights", "teacher", "vllm", *(["kv_cache"] if tensors.has_pool else [])}
        for parts in phases.values():
            moving = sum(size for name, size in parts.items() if name not in laid_out_once)
            parts["margin"] = CUDA_CONTEXT_BYTES + _FRAGMENTATION * moving
        return {phase: {name: size / GIB for name, size in parts.items()} for phase, parts in phases.items()}


def _disk(recipe: Recipe, shape: Shape, teacher: Shape | None) -> Parts:
    """Beside the checkpoints that are kept stand one that is being written and, with validation, the best."""
    adapter = 4 * shape.adapter(recipe.model.lora_rank)
    stages = sum(bool(getattr(recipe, stage)) for stage in NO_TRAINING)
    checkpoint = adapter * (1 + STATE_BYTES[recipe.model.optimizer] / 4)
    standing = KEPT + 1 + bool(recipe.grpo and recipe.grpo.validate_every != 0) if stages else 0
    if recipe.grpo and recipe.grpo.max_hours and recipe.verifier:  # GRPO's may stay while the verifier is trained.
        standing += KEPT
    sizes = {"model": 2 * shape.parameters, "run": stages * adapter + standing * checkpoint}
    if teacher:
        sizes["model"] += 2 * teacher.parameters
    if recipe.export:
        sizes["export"] = shape.parameters * sum(working_bits(load_presets(recipe.export)).values()) / 8
    return {name: size / 1e9 for name, size in sizes.items()}


def _rounded(sizes: Parts) -> Parts:
    return {name: round(size, 2) for name, size in sizes.items()}
