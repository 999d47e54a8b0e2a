"""Explains a stretch of steps in which GRPO has nothing to learn from."""

from typing import Any

from localrl import console

_PATIENCE = 5


class StallWatch:
    """Warns, with the likely cause, after five steps in which every advantage is zero."""

    def __init__(self) -> None:
        self._flat_steps = 0

    def see(self, metrics: dict[str, Any]) -> None:
        self._flat_steps = self._flat_steps + 1 if metrics["flat_groups"] == 1 else 0
        if self._flat_steps % (4 * _PATIENCE) == _PATIENCE and metrics["episodes"]:
            console.warn(
                f"For {self._flat_steps} steps, the rollouts of each group have all had the same reward, "
                f"so nothing is being learned. {_cause(metrics)}"
            )


def _cause(metrics: dict[str, Any]) -> str:
    if metrics["success"] == 1:
        return "Every episode is won at the same cost: these tasks are mastered, and training can stop."
    if metrics["flagged"] + metrics["endings"].get("vetoed", 0) > metrics["episodes"] / 2:
        return "Most episodes are flagged or vetoed. Their reasons are in the run's episodes folder."
    if metrics["cut_off"] > metrics["steps"] / 2:
        return "Most replies are cut off. Raise agent.max_reply_tokens, or turn agent.thinking off."
    if metrics["endings"].get("out_of_context", 0) > metrics["episodes"] / 2:
        return "Most episodes run out of context. Raise model.max_length, or set harness.window."
    if metrics["success"] == 0 and metrics["endings"].get("lost", 0) > metrics["episodes"] / 2:
        return "No episode is won. If the replies in the run's episodes folder are wrong indeed, train with SFT first."
    if metrics["success"] == 0:
        return "No episode is won. Train on more demonstrations first, or raise env.max_steps."
    return "Each task is always won or always lost. Raise grpo.temperature or grpo.group_size."
