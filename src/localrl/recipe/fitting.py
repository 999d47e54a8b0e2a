"""The settings that supervised stages share, and those of distillation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from localrl.recipe.section import Section


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Sources = Annotated[list[str], BeforeValidator(_listed)]


class FitSettings(Section):
    epochs: float = Field(1.0, gt=0, description="Passes over the examples.")
    max_steps: int | None = Field(None, ge=1, description="Stop after this many optimizer steps, if that is sooner.")
    batch_size: int = Field(1, ge=1, description="Conversations in one forward pass.")
    accumulation: int = Field(8, ge=1, description="Forward passes in one optimizer step.")
    learning_rate: float = Field(
        2e-4, gt=0, le=1, description="The peak rate, after a warm-up and before linear decay."
    )
    checkpoint_every: int = Field(25, ge=1, description="Optimizer steps between checkpoints.")


class CurriculumSettings(Section):
    reserve: float = Field(
        0.2, ge=0, lt=1, description="The share of the easiest third that is saved for later stages."
    )
    router: str | None = Field(None, description="A `router.json`, for examples that have no `demand` of their own.")


class TeacherSettings(Section):
    name: str = Field(
        min_length=1, description="A Hugging Face model name, or a folder, with the student's vocabulary."
    )
    adapter: str | None = Field(None, description="A LoRA adapter for it.")
    quantization: Literal["nf4", "none"] = Field("nf4", description="How it is stored.")


class DistillSettings(Section):
    teacher: TeacherSettings
    data: Sources = Field([], description="Conversations whose prompts the student answers. With none, it plays tasks.")
    steps: int = Field(100, ge=1, description="Optimizer steps, each on fresh samples.")
    prompts_per_step: int = Field(16, ge=1, description="The prompts, or tasks, of a step.")
    held_out: int = Field(32, ge=1, description="Prompts, or held-out tasks, on which KL is measured before and after.")
    top_k: int = Field(
        64, ge=1, description="The student's likeliest tokens, each a bin of the KL. The rest is one more."
    )
    temperature: float = Field(1.0, gt=0, description="For the student's samples.")
    learning_rate: float = Field(1e-4, gt=0, le=1, description="AdamW's rate at the first step. It falls toward 0.")
    curriculum: CurriculumSettings | None = Field(CurriculumSettings(), description="Null shuffles the data's prompts.")
    checkpoint_every: int = Field(5, ge=1, description="Steps between checkpoints.")
