"""`localrl eval`: scores one target and writes nothing, or compares models and harnesses in a folder that resumes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.evaluation.grid import Grid, harnesses
from localrl.recipe.loading import is_overridden
from localrl.recipe.stages import NO_TRAINING
from localrl.runtime.eval_models import Opened, opened, score_model
from localrl.runtime.targets import Target, named_recipe, resolve_target

Scores = dict[str, Any]


def score_target(
    target: Target, overrides: Sequence[str], recipe_name: str | None, against: Sequence[str], out: Path | None
) -> Scores:
    if recipe_name and target.kind == "run":
        raise InputError(f"{target.name} has its own recipe, so --recipe does not apply. Change it with key=value.")
    raw = named_recipe(recipe_name) if recipe_name else target.recipe()
    if raw is None or not (raw.get("env") or is_overridden(overrides, "env")):
        raise InputError(
            f"There are no tasks to score {target.name} on. Name a run or a recipe that has an env section, "
            "as in --recipe quickstart."
        )
    raw |= NO_TRAINING | {"export": None, "serve": None, "eval": raw.get("eval") or {}, "model": raw.get("model") or {}}
    verifier = (resolve_target(recipe_name) if recipe_name else target).verifier

    with ExitStack() as stack:
        runtime, settings, models = first = stack.enter_context(
            opened(target, raw, overrides, verifier, not recipe_name)
        )
        if not (against or out or settings.compares):
            return {
                one.name: score_model(runtime, one, one.experience or runtime.experience, settings)[0] for one in models
            }
        targets = {_label(target): first}
        for other in (_beside(target, name) for name in against):
            if _label(other) in targets:
                raise InputError(f"{_label(other)} is named twice.")
            passed_on = _passed_on(overrides, other, runtime.recipe.model.max_length)
            targets[_label(other)] = stack.enter_context(opened(other, raw, passed_on, verifier, is_own=False))
        folder = out or (target.run.comparison if target.run else Path("runs", "comparison"))
        return {"comparison": _compare(targets, folder, verifier)}


def _compare(targets: dict[str, Opened], folder: Path, verifier: Path | None) -> Scores:
    first, settings, _ = next(iter(targets.values()))
    columns = harnesses(first.recipe, settings, first.experience)
    for column in columns:
        first.evaluator(column.recipe.harness)
    for _, _, models in targets.values():
        models[0].check()
    grid = Grid(columns, settings, folder, verifier)
    with grid.claimed():
        for label, (runtime, _, models) in targets.items():
            for model in models:
                labelled = label if len(models) == 1 else f"{label}:{model.name}"
                grid.play(model if len(targets) == 1 else replace(model, name=labelled))
            runtime.unload()
        return grid.result()


def _passed_on(overrides: Sequence[str], other: Target, max_length: int) -> list[str]:
    """Another target gets the first one's tasks, harness, experience and context length, and keeps its own weights."""
    own = ("model.name", "model.adapter", *(() if other.kind == "run" else ("eval.models",)))
    return [*(one for one in overrides if not is_overridden([one], *own)), f"model.max_length={max_length}"]


def _beside(first: Target, name: str) -> Target:
    """The key goes only to the address that it was given for."""
    other = resolve_target(name)
    return replace(other, api_key_env=first.api_key_env) if other.name == first.name else other


def _label(target: Target) -> str:
    return f"{target.name}#{target.model}" if target.model else target.name
