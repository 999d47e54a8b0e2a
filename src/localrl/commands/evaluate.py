"""`localrl eval`: scores one target and writes nothing, or compares models and harnesses in a folder that resumes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from localrl.errors import InputError
from localrl.evaluation.grid import Grid, harnesses
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.schema import Recipe
from localrl.recipe.stages import NO_TRAINING
from localrl.runs.folder import RunFolder
from localrl.runtime.eval_models import Opened, Target, opened
from localrl.runtime.targets import named_recipe, recipe_around, run_around, verifier_around

Scores = dict[str, Any]


def score_target(
    target: Target, overrides: Sequence[str], recipe_name: str | None, against: Sequence[str], out: Path | None
) -> Scores:
    target = target.resolved()
    run = run_around(target.path)
    if recipe_name and run and target.path == run.path:
        raise InputError(f"{target.name} has its own recipe, so --recipe does not apply. Change it with key=value.")
    raw = named_recipe(recipe_name) if recipe_name else recipe_around(target.path)
    if raw is None or not (raw.get("env") or any(one.strip().startswith("env") for one in overrides)):
        raise InputError(
            f"There are no tasks to score {target.name} on. Name a run or a recipe that has an env section, "
            "as in --recipe quickstart."
        )
    raw |= NO_TRAINING | {"export": None, "serve": None, "eval": raw.get("eval") or {}, "model": raw.get("model") or {}}
    verifier = verifier_around(recipe_name or target.path)

    with ExitStack() as stack:
        bench, eval_models = first = stack.enter_context(opened(target, raw, overrides, verifier, not recipe_name))
        assert bench.recipe.eval
        if not (against or out or bench.recipe.eval.compares):
            return {one.name: bench.score(one, one.experience or bench.experience)[0] for one in eval_models}
        targets = {_label(target): first}
        for other in (_beside(target, name) for name in against):
            if _label(other) in targets:
                raise InputError(f"{_label(other)} is named twice.")
            targets[_label(other)] = stack.enter_context(
                opened(other, raw, _passed_on(overrides, other, bench.recipe), verifier, is_own=False)
            )
        folder = out or (run.comparison if run else Path("runs", "comparison"))
        return {"comparison": _compare(targets, folder, verifier)}


def _compare(targets: dict[str, Opened], folder: Path, verifier: Path | None) -> Scores:
    first, _ = next(iter(targets.values()))
    settings = first.recipe.eval or EvalSettings()
    columns = harnesses(first.recipe, settings, first.experience)
    for column in columns:
        first.evaluator(column.recipe.harness)
    for _, eval_models in targets.values():
        eval_models[0].check()
    grid = Grid(columns, settings, folder, verifier)
    with grid.claimed():
        for label, (bench, eval_models) in targets.items():
            for eval_model in eval_models:
                name = (
                    eval_model.name
                    if len(targets) == 1
                    else label
                    if len(eval_models) == 1
                    else f"{label}:{eval_model.name}"
                )
                grid.play(replace(eval_model, name=name))
            bench.unload()
        return grid.result()


def _passed_on(overrides: Sequence[str], other: Target, first: Recipe) -> list[str]:
    """Another target gets the first one's tasks, harness, experience and room, and keeps its own weights."""
    own = ("model.name", "model.adapter", *(() if RunFolder(other.path).exists() else ("eval.models",)))
    return [
        *(one for one in overrides if not one.strip().startswith(own)),
        f"model.max_length={first.model.max_length}",
    ]


def _beside(first: Target, name: str) -> Target:
    """The key goes only to the address that it was given for."""
    other = Target(name).resolved()
    return replace(other, api_key_env=first.api_key_env) if other.name == first.name else other


def _label(target: Target) -> str:
    return f"{target.name}#{target.model}" if target.model else target.name
