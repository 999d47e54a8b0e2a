"""The settings of evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from localrl.recipe.harness import HarnessSettings
from localrl.recipe.section import EachLike, Limit, Section, setting, written_out
from localrl.recipe.stages import ModelName

Split = Literal["seen", "unseen"]


class EvalSettings(Section):
    """Evaluation on held-out tasks."""

    tasks: dict[Split, Annotated[int, Field(ge=0)]] = setting(
        {"seen": 140, "unseen": 140}, "The most held-out tasks of each split. One number sets both."
    )
    temperature: float = setting(0.0, "0 decodes greedily.", ge=0)
    models: list[ModelName] = setting(
        ["base", "start", "sft", "distill", "grpo"],
        "Which to score, where they exist. `start` is `model.adapter`.",
        min_length=1,
    )
    empty_experience: bool = setting(False, "Score with nothing to recall, to see what experience is worth.")
    runs: int = setting(
        1, "How many times [a comparison](comparing.md) plays each task, for Pass@k.", Limit(4096), ge=1
    )
    harnesses: dict[str, dict[str, Any]] = setting(
        {}, "Harnesses to compare, each as changes to `harness`.", EachLike(HarnessSettings)
    )
    ablate: bool = setting(False, "Also compare with each of the four harness actions removed.")

    @property
    def compares(self) -> bool:
        return bool(self.harnesses) or self.ablate or self.runs > 1

    @field_validator("tasks", mode="before")
    @classmethod
    def _same_for_both(cls, value: Any) -> Any:
        return written_out(value) if isinstance(value, int) else value

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if not any(self.tasks.values()):
            raise ValueError("eval.tasks holds no task. To skip evaluation, use eval=null")
        if self.runs > 1 and not self.temperature:
            raise ValueError("greedy runs would all be the same. With eval.runs, set eval.temperature above 0")
        return self
