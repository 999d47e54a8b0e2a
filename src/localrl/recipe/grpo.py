"""GRPO's settings."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from localrl.recipe.endpoints import EndpointSettings, ServerSettings
from localrl.recipe.section import FILE, MAY_CHANGE, Limit, Section, setting, written_out


class AsynchronousSettings(Section):
    """Sampling ahead of training, and the weight of the off-policy tokens that result."""

    ahead: int = setting(1, "The most steps that sampling may run ahead of training.", Limit(256), ge=0)
    fresh: int = setting(1, "A token that is at most this many steps old has its full weight.", ge=0)
    decay: float = setting(0.5, "Each further step of age multiplies its weight by exp(-decay).", ge=0)
    oldest: int = setting(4, "A token older than this has no weight. `ahead` cannot exceed it.", ge=0)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.oldest < self.fresh:
            raise ValueError("oldest cannot be less than fresh")
        if self.oldest < self.ahead:
            raise ValueError("ahead cannot exceed oldest, or whole batches would be played for no weight")
        return self


class RewardSettings(Section):
    """One term of the reward. Further keys are the function's own [settings](rewards.md)."""

    model_config = ConfigDict(extra="allow")

    file: str | None = setting(None, "A Python file that defines the function. Null means a bundled one.", FILE)
    weight: float = setting(1.0, "Multiplies the function's result.")
    is_cost: bool | None = setting(
        None,
        "Whether [`protect_wins`](rewards.md#wins-outrank-losses) treats it as a cost or as partial credit. Null "
        "decides by the function's form.",
    )


class JudgeSettings(Section):
    """A frozen model that vetoes wins that came from cheating."""

    endpoint: EndpointSettings | None = setting(None, "Null means the base model, with the adapter off.")
    rules: str = setting("", "What else counts as cheating in your tasks, in plain words.")
    threshold: float = setting(0.5, "The base model vetoes when it is this sure of cheating.", gt=0, lt=1)
    max_chars: int = setting(
        16000, "The most characters of an episode that it is shown. Tool results are cut first.", ge=500
    )


class ScaffoldingSettings(Section):
    """Training the model to propose its own scaffolds."""

    proposals: int = setting(
        3, "Scaffolds proposed per task. Each gets a group, as does the current one.", Limit(256), ge=2
    )
    credit: float = setting(1.0, "The weight of a proposal's reward. At 0, the model does not learn to propose.", ge=0)
    invalid: float = setting(0.1, "An invalid proposal earns this much less than the worst scaffold.", ge=0)
    max_tokens: int = setting(128, "A longer proposal is cut off and counts as invalid.", ge=1)


class AdvantageSettings(Section):
    """[Your own function](rewards.md#write-an-advantage-function) from a group's episodes to their advantages."""

    file: str = setting(..., "A Python file that defines the function.", FILE, min_length=1)
    function: str = setting("advantages", "The function's name.")


class GrpoSettings(Section):
    """Reinforcement learning with [GRPO](training.md)."""

    steps: int = setting(100, "Batches of rollouts. Raising it continues a finished run.", ge=1)
    tasks_per_step: int = setting(8, "Tasks in a batch. Each gets a group of rollouts.", Limit(4096), ge=1)
    group_size: int = setting(8, "Rollouts of each task.", Limit(4096), ge=2)
    updates_per_step: int = setting(1, "Optimizer steps per batch. A group is never split between two.", ge=1)
    learning_rate: float = setting(1e-5, "AdamW's learning rate, once it has warmed up.", gt=0, le=1)
    warmup_steps: int = setting(0, "The rate rises evenly over this many steps.", ge=0)
    weight_decay: float = setting(0.0, "AdamW's weight decay.", ge=0, le=1)
    schedule: Literal["constant", "linear"] = setting("constant", "`linear` lowers the rate toward 0.")
    max_grad_norm: float = setting(1.0, "Gradients are clipped to this norm.", gt=0)
    temperature: float = setting(1.0, "For sampling, and for the log-probs that are trained.", gt=0)
    clip_low: float = setting(0.2, "The probability ratio is clipped at 1 minus this.", ge=0, lt=1)
    clip_high: float = setting(0.28, "The probability ratio is clipped at 1 plus this.", ge=0)
    kl: float = setting(0.0, "The weight of the KL from the policy that GRPO started with.", ge=0)
    scale_advantages: bool = setting(
        False,
        "Divide advantages by the group's standard deviation. If a whole group wins, that cancels a call's price.",
    )
    hindsight: bool = setting(
        True, "Measure how much each call helped a win, and drop those worth less than their price."
    )
    imitation: float = setting(1.0, "The weight of a likelihood loss on wins, with the needless calls dropped.", ge=0)
    step_credit: float = setting(0.0, "The weight of step-level advantages.", ge=0)
    discount: float = setting(0.95, "Discounts returns, for step-level advantages.", gt=0, le=1)
    advantage: AdvantageSettings | None = setting(
        None, "Your own advantage function. Null uses an episode's reward minus its group's mean."
    )
    rewards: dict[str, RewardSettings] = setting(
        {"success": RewardSettings(), "harness_cost": RewardSettings()},
        "Reward functions by name, each with its settings.",
        min_length=1,
    )
    protect_wins: bool = setting(True, "In a group, rank every win above every loss, and never reward quitting.")
    asynchronous: AsynchronousSettings | None = setting(
        None, "[Sample the next steps](hardware.md#sample-while-training-asynchronous-grpo) while this one trains."
    )
    server: ServerSettings | None = setting(
        None, "[A vLLM server](hardware.md#sample-on-a-vllm-server) that samples the rollouts."
    )
    judge: JudgeSettings | None = setting(
        None,
        "[A frozen model](terminal.md#defences-against-cheating-reward-hacking) that reads each win, and can veto it.",
    )
    scaffolding: ScaffoldingSettings | None = setting(
        None, "[Learn to propose scaffolds](scaffolds.md), and keep the best."
    )
    checkpoint_every: int | None = setting(
        None, "Steps between checkpoints. Null is 1, or 15 minutes if one is over 100 MB.", MAY_CHANGE, ge=1
    )
    max_hours: float | None = setting(
        None,
        "End GRPO [within this time](first-night.md#5-train-within-a-time-limit), and go on to the next stage.",
        MAY_CHANGE,
        gt=0,
    )
    validate_every: int | None = setting(
        None, "Steps between validations. Null chooses by their cost. 0 keeps the last step without validating.", ge=0
    )
    max_sampler_gap: float | None = setting(
        None,
        "Stop if the sampler's and the trainer's log-probs differ by this much. Null chooses by [the "
        "precision](backends.md#the-start-up-check).",
        MAY_CHANGE,
        gt=0,
    )

    @property
    def rollouts_per_task(self) -> int:
        return self.group_size * (self.scaffolding.proposals + 1 if self.scaffolding else 1)

    @model_validator(mode="after")
    def _one_estimator(self) -> Self:
        ignored = [name for name in ("scale_advantages", "step_credit") if getattr(self, name)]
        if self.advantage and ignored:
            raise ValueError(f"{ignored[0]} is part of the built-in advantages, which advantage replaces. Remove one")
        return self

    @field_validator("rewards", mode="before")
    @classmethod
    def _names_alone(cls, value: Any) -> Any:
        if isinstance(value, dict) and (bare := [name for name, settings in value.items() if settings is None]):
            raise ValueError(f"'{bare[0]}' has no settings. Write '{bare[0]}: {{}}' for its defaults")
        return written_out(value) if isinstance(value, list) else value
