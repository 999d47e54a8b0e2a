"""GRPO's settings."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from localrl.recipe.endpoints import EndpointSettings, ServerSettings
from localrl.recipe.section import Section, written_out


class AsynchronousSettings(Section):
    ahead: int = Field(1, ge=0, description="The most steps that are played ahead of the one being trained.")
    fresh: int = Field(1, ge=0, description="A token that is at most this many steps old has its full weight.")
    decay: float = Field(0.5, ge=0, description="Each further step multiplies its weight by e to the minus this.")
    oldest: int = Field(4, ge=0, description="An older token has no weight.")

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.oldest < self.fresh:
            raise ValueError("oldest cannot be less than fresh")
        if self.oldest < self.ahead:
            raise ValueError("ahead cannot exceed oldest, or whole batches would be played for no weight")
        return self


class RewardSettings(Section):
    """Further keys are the reward function's own settings."""

    model_config = ConfigDict(extra="allow")

    file: str | None = Field(None, description="A Python file that defines the function. Null means a bundled one.")
    weight: float = Field(1.0, description="Multiplies the function's result.")
    is_cost: bool | None = Field(
        None, description="Whether `protect_wins` treats it as a cost, and not as credit. Null goes by its form."
    )


class JudgeSettings(Section):
    endpoint: EndpointSettings | None = Field(None, description="Null means the base model, with the adapter off.")
    rules: str = Field("", description="What else counts as cheating in your tasks, in plain words.")
    threshold: float = Field(0.5, gt=0, lt=1, description="The base model vetoes when it is this sure of cheating.")
    max_chars: int = Field(16000, ge=500, description="The most of an episode that is shown. Results are cut first.")


class ScaffoldingSettings(Section):
    proposals: int = Field(3, ge=2, description="Scaffolds proposed for a task. Each, and the last one, gets a group.")
    credit: float = Field(1.0, ge=0, description="Multiplies a proposal's reward. At 0, proposing is not trained.")
    invalid: float = Field(0.1, ge=0, description="An invalid proposal earns this much less than the worst scaffold.")
    max_tokens: int = Field(128, ge=1, description="A longer proposal is cut off and counts as invalid.")


class GrpoSettings(Section):
    steps: int = Field(100, ge=1, description="Batches of rollouts.")
    tasks_per_step: int = Field(8, ge=1, description="Groups in a batch.")
    group_size: int = Field(8, ge=2, description="Rollouts of each task.")
    updates_per_step: int = Field(1, ge=1, description="Optimizer steps that a batch's whole groups are divided among.")
    learning_rate: float = Field(1e-5, gt=0, le=1, description="AdamW's rate at the first step.")
    schedule: Literal["constant", "linear"] = Field("constant", description="`linear` lowers the rate toward 0.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to this norm.")
    temperature: float = Field(1.0, gt=0, description="For sampling, and for the log-probs that are trained.")
    clip_low: float = Field(0.2, ge=0, lt=1, description="The probability ratio is clipped at 1 minus this.")
    clip_high: float = Field(0.28, ge=0, description="The probability ratio is clipped at 1 plus this.")
    kl: float = Field(0.0, ge=0, description="The weight of the KL from the policy that GRPO started with.")
    scale_advantages: bool = Field(False, description="Divide by the group's deviation, which cancels a call's price.")
    hindsight: bool = Field(True, description="Measure each call in a win, and cut those worth less than their price.")
    imitation: float = Field(1.0, ge=0, description="The weight of learning wins, less those calls, by likelihood.")
    step_credit: float = Field(0.0, ge=0, description="The weight of step-level advantages.")
    discount: float = Field(0.95, gt=0, le=1, description="Discounts returns, for step-level advantages.")
    rewards: dict[str, RewardSettings] = Field(
        {"success": RewardSettings(), "harness_cost": RewardSettings()},
        min_length=1,
        description="Reward functions by name, each with its settings.",
    )
    protect_wins: bool = Field(True, description="In a group, any win outranks any loss, and quitting never pays.")
    asynchronous: AsynchronousSettings | None = Field(
        None, description="Play the next steps while this one is trained."
    )
    server: ServerSettings | None = Field(None, description="A vLLM server that samples the rollouts.")
    judge: JudgeSettings | None = Field(None, description="A frozen model that reads each win, and can only veto it.")
    scaffolding: ScaffoldingSettings | None = Field(None, description="Learn to propose scaffolds, and keep the best.")
    checkpoint_every: int = Field(1, ge=1, description="Steps between checkpoints.")
    max_hours: float | None = Field(None, gt=0, description="End GRPO within this time, and go on to the next stage.")
    validate_every: int | None = Field(
        None, ge=0, description="Steps between validations. Null goes by their cost. 0 keeps the last step unseen."
    )
    max_sampler_gap: float | None = Field(
        None, gt=0, description="Stop if the sampler's log-probs are this far off. Null goes by the precision."
    )

    @property
    def rollouts_a_task(self) -> int:
        return self.group_size * (self.scaffolding.proposals + 1 if self.scaffolding else 1)

    @field_validator("rewards", mode="before")
    @classmethod
    def _names_alone(cls, value: Any) -> Any:
        if isinstance(value, dict) and (bare := [name for name, settings in value.items() if settings is None]):
            raise ValueError(f"'{bare[0]}' has no settings. Write '{bare[0]}: {{}}' for its defaults")
        return written_out(value) if isinstance(value, list) else value
