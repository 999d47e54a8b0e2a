"""The names of a run's stages, in order. Each is also a section of the recipe. `commands/run` runs them."""

from typing import Any, Literal

ModelName = Literal["base", "start", "sft", "distill", "grpo"]
TITLES = {"sft": "SFT", "distill": "Distillation", "grpo": "GRPO"}
POLICY_STAGES = tuple(TITLES)
"""Those that leave an adapter for the policy, in order."""
TRAINING_STAGES = (*POLICY_STAGES, "verifier")
STAGES = (*TRAINING_STAGES, "eval", "export")
NO_TRAINING = dict.fromkeys((*TRAINING_STAGES, "improve"))
"""The sections to take out of a recipe that is only to be played."""


def undoing(stage: str, validation: dict[str, Any]) -> str:
    """Says why a stage hands on the model that it was given. `validation` is the stage's in a summary."""
    return (
        f"{TITLES[stage]} made the model worse, and was undone: its adapter is the model that it started from. "
        f"On {validation['evidence']}, that had {validation['kept']}, and the trained one {validation['last']}."
    )
