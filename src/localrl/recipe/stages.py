"""The stages that train the policy, and the models that they leave."""

from typing import Literal

Stage = Literal["base", "start", "sft", "distill", "grpo"]
TITLES = {"sft": "SFT", "distill": "Distillation", "grpo": "GRPO"}
POLICY_STAGES = tuple(TITLES)
"""Those that leave an adapter for the policy, in order."""
NO_TRAINING = dict.fromkeys((*POLICY_STAGES, "verifier", "improve"))
"""The sections to take out of a recipe that is only to be played."""
