"""The settings of the stages that learn from a teacher: SFT, distillation and the verifier."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.harness import HarnessSettings, VerifySettings
from localrl.recipe.scaffold import Scaffold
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


class SftSettings(FitSettings):
    demonstrations: int = Field(0, ge=0, description="Episodes that the teacher plays. Those it wins are trained on.")
    teacher: EndpointSettings | None = Field(None, description="Null means the environment's scripted expert.")
    data: Sources = Field([], description="Files, folders or hub data sets of conversations.")
    skip_bad_rows: bool = Field(
        False, description="Count the rows that cannot be used and go on, in place of stopping."
    )
    split_long: bool = Field(True, description="Fit a late reply of a long conversation by leaving out earlier turns.")
    scaffolds: list[Scaffold] = Field([], description="Examples that the model learns to propose, and to play under.")
    mixture: dict[str, Annotated[float, Field(ge=0)]] = Field(
        {}, description="Weights of the kinds of task among the demonstrations. A kind that is not named has 1."
    )
    curriculum: CurriculumSettings | None = Field(None, description="Learn in three stages, of rising demand.")

    @model_validator(mode="after")
    def _has_examples(self) -> Self:
        if not self.demonstrations and not self.data:
            raise ValueError("there is nothing to train on. Set sft.demonstrations or sft.data, or skip with sft=null")
        if not self.demonstrations and (used := [n for n in ("teacher", "scaffolds", "mixture") if getattr(self, n)]):
            raise ValueError(f"sft.{used[0]} is set, but sft.demonstrations is 0")
        return self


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
    tasks_per_step: int = Field(16, ge=1, description="The tasks, or prompts of the data, in a step.")
    test_tasks: int = Field(
        32, ge=1, description="Prompts, or held-out tasks, on which KL is measured before and after."
    )
    top_k: int = Field(
        64, ge=1, description="The student's likeliest tokens, each a bin of the KL. The rest is one more."
    )
    temperature: float = Field(1.0, gt=0, description="For the student's samples.")
    learning_rate: float = Field(1e-4, gt=0, le=1, description="AdamW's rate at the first step. It falls toward 0.")
    curriculum: CurriculumSettings | None = Field(CurriculumSettings(), description="Null shuffles the data's prompts.")
    checkpoint_every: int = Field(5, ge=1, description="Steps between checkpoints.")


class VerifierSettings(FitSettings):
    teacher: EndpointSettings | None = Field(None, description="Null means the environment's scripted expert.")
    tasks: int = Field(256, ge=1, description="Training tasks on which the teacher judges the policy's candidates.")
    test_tasks: int = Field(32, ge=1, description="Held-out tasks on which agreement with the teacher is measured.")
    candidates: int = Field(8, ge=2, le=26, description="Replies that are sampled for a turn.")
    temperature: float = Field(1.0, gt=0, description="For sampling them.")
    reasoning: bool = Field(True, description="Learn to explain and score. Off, it learns to answer with one token.")
    max_tokens: int = Field(256, ge=1, description="The longest verdict of the distilled verifier.")
    max_chars: int = Field(8000, ge=500, description="The most of an episode that is shown. Results are cut first.")

    def taught(self, harness: HarnessSettings) -> HarnessSettings:
        """The harness in which the teacher judges every pair, and always with its reasons."""
        shared = self.model_dump(include={"candidates", "temperature", "max_tokens", "max_chars"})
        by = {"endpoint": self.teacher} if self.teacher else {"by": "expert"}
        verify = VerifySettings.model_validate({"method": "pairs", **shared, **by})
        return harness.model_copy(update={"verify": verify, "attempts": None})
