"""Lets a build play the first evaluation tasks."""

from typing import Any

from localrl.evaluation.scores import evaluate
from localrl.export.source import ExportSource
from localrl.recipe.evaluation import EvalSettings
from localrl.rollout.requests import Agent


def play(name: str, agent: Agent, source: ExportSource, one_at_a_time: bool = False) -> dict[str, Any]:
    """`trained_success` is the trained model's on the same tasks, where the run's evaluation covered them."""
    recipe, engine = source.recipe, source.engine
    assert engine and recipe.export
    scored = source.scores.get(source.stage, {})
    split = scored.get("split") or ("seen" if engine.spec.env.tasks("seen") else "unseen")
    settings = (recipe.eval or EvalSettings()).model_copy(update={"tasks": {split: recipe.export.play}})
    engine = engine.one_at_a_time() if one_at_a_time else engine
    score, _ = evaluate(name, engine, agent, source.experience, settings, recipe.seed)
    outcomes = score["splits"][split]["outcomes"]
    trained = scored["splits"][split]["outcomes"][: len(outcomes)] if scored else ""
    helped = any(scored.get("harness", {}).get(name) for name in ("verify", "attempts"))  # A build plays alone.
    comparable = len(trained) == len(outcomes) and "-" not in trained + outcomes and not helped
    figures = {key: score[key] for key in ("split", "episodes", "success", "interval", "harness_calls")}
    return figures | {
        "outcomes": outcomes,
        "trained_success": trained.count("1") / len(trained) if comparable else None,
    }
