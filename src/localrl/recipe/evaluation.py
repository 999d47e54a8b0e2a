"""The settings of evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from localrl.recipe.section import Section, written_out
from localrl.recipe.stages import Stage

Split = Literal["seen", "unseen"]


class EvalSettings(Section):
    tasks: dict[Split, Annotated[int, Field(ge=0)]] = Field(
        {"seen": 140, "unseen": 140}, description="The most held-out tasks of each split. One number sets both."
    )
    temperature: float = Field(0.0, ge=0, description="0 decodes greedily.")
    models: list[Stage] = Field(
        ["base", "start", "sft", "distill", "grpo"],
        min_length=1,
        description="Which to score, where they exist. `start` is `model.adapter`.",
    )
    empty_experience: bool = Field(False, description="Score with nothing to recall, to see what experience is worth.")
    runs: int = Field(1, ge=1, description="Times that a comparison plays each task, for Pass@k.")
    harnesses: dict[str, dict[str, Any]] = Field({}, description="Harnesses to compare, each as changes to `harness`.")
    ablate: bool = Field(False, description="Also compare with each of the four actions taken away.")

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
