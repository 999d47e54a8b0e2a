"""The settings of the stages that learn from a teacher: SFT, distillation and the verifier."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.harness import HarnessSettings, VerifySettings
from localrl.recipe.model import ModelSettings
from localrl.recipe.scaffold import Scaffold
from localrl.recipe.section import ADAPTER, DATA, FILE, MAY_CHANGE, MODEL, Limit, Section, setting

Sources = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class FitSettings(Section):
    """The optimizer settings of the stages that train as SFT does."""

    epochs: float = setting(1.0, "Passes over the examples.", Limit(4096), gt=0)
    max_steps: int | None = setting(None, "Stop after this many optimizer steps, if that is sooner.", ge=1)
    batch_size: int = setting(1, "Conversations in one forward pass.", Limit(4096), ge=1)
    accumulation: int = setting(8, "Forward passes in one optimizer step.", Limit(4096), ge=1)
    learning_rate: float = setting(2e-4, "The peak learning rate, between warm-up and linear decay.", gt=0, le=1)
    weight_decay: float = setting(0.0, "AdamW's weight decay.", ge=0, le=1)
    checkpoint_every: int | None = setting(
        None, "Optimizer steps between checkpoints. Null is 25, or 15 minutes if one is over 100 MB.", MAY_CHANGE, ge=1
    )


class CurriculumSettings(Section):
    """Training on easy examples first."""

    reserve: float = setting(
        0.2, "The share of the easiest third of the examples that is saved for later phases.", ge=0, lt=1
    )
    router: str | None = setting(
        None, "A refitted `router.json`, to rate the difficulty of examples that have no `demand`.", FILE
    )


class SftSettings(FitSettings):
    """Supervised fine-tuning, on demonstrations or on your conversations."""

    demonstrations: int = setting(
        0, "Episodes that the teacher plays. Those it wins are trained on.", Limit(10**6), ge=0
    )
    teacher: EndpointSettings | None = setting(
        None, "The model that plays the demonstrations. Null uses the scripted expert."
    )
    data: Sources = setting([], "Files, folders or Hub datasets of [conversations](data.md).", DATA)
    skip_bad_rows: bool = setting(False, "Skip and count unusable rows, instead of stopping.")
    split_long: bool = setting(True, "Drop early turns of a long conversation, so that its later replies fit.")
    scaffolds: list[Scaffold] = setting(
        [],
        "[Example scaffolds](scaffolds.md#teach-the-format-to-a-small-model), which the model learns to propose and "
        "follow.",
    )
    mixture: dict[str, Annotated[float, Field(ge=0)]] = setting(
        {}, "Weights of the kinds of task among the demonstrations. A kind that is not named has 1."
    )
    curriculum: CurriculumSettings | None = setting(
        None, "Train in [three phases](improving.md#train-from-easy-to-hard-curriculum), from easy to hard."
    )

    @model_validator(mode="after")
    def _has_examples(self) -> Self:
        if not self.demonstrations and not self.data:
            raise ValueError("there is nothing to train on. Set sft.demonstrations or sft.data, or skip with sft=null")
        if not self.demonstrations and (used := [n for n in ("teacher", "scaffolds", "mixture") if getattr(self, n)]):
            raise ValueError(f"sft.{used[0]} is set, but sft.demonstrations is 0")
        return self


class TeacherSettings(Section):
    """The local model that distillation learns from."""

    name: str = setting(..., "A Hugging Face model name or folder, with the student's vocabulary.", MODEL, min_length=1)
    adapter: str | None = setting(None, "A LoRA adapter for it.", ADAPTER)
    quantization: Literal["nf4", "none"] = setting("nf4", "How the teacher is stored.")


class DistillSettings(Section):
    """On-policy [distillation](improving.md#distil-from-a-larger-model) from a teacher model."""

    teacher: TeacherSettings
    data: Sources = setting([], "Conversations whose prompts the student answers. With none, it plays tasks.", DATA)
    steps: int = setting(100, "Optimizer steps, each on fresh samples.", ge=1)
    tasks_per_step: int = setting(16, "The tasks, or prompts of the data, in a step.", Limit(4096), ge=1)
    test_tasks: int = setting(
        32, "Prompts or held-out tasks on which KL is measured. At most a fifth of the data.", ge=1
    )
    top_k: int = setting(
        64, "KL is computed over this many of the student's top tokens, and one bin for the rest.", ge=1
    )
    temperature: float = setting(1.0, "The student's sampling temperature.", gt=0)
    learning_rate: float = setting(1e-4, "The first step's learning rate. It decays toward 0.", gt=0, le=1)
    curriculum: CurriculumSettings | None = setting(
        CurriculumSettings(), "Order the data's prompts from easy to hard. Null shuffles them."
    )
    checkpoint_every: int | None = setting(
        None, "Steps between checkpoints. Null is 5, or 15 minutes if one is over 100 MB.", MAY_CHANGE, ge=1
    )

    def teacher_model(self, student: ModelSettings) -> ModelSettings:
        """The teacher is loaded as the student is."""
        return student.model_copy(update=self.teacher.model_dump() | {"gradient_checkpointing": False})


class VerifierSettings(FitSettings):
    """[Training a verifier](verification.md#train-a-verifier-by-distillation) on a teacher's verdicts."""

    teacher: EndpointSettings | None = setting(
        None, "The model whose verdicts are learned. Null uses the household's scripted expert."
    )
    tasks: int = setting(256, "Training tasks on which the teacher judges the policy's candidates.", Limit(10**6), ge=1)
    test_tasks: int = setting(32, "Held-out tasks on which agreement with the teacher is measured.", ge=1)
    candidates: int = setting(8, "Replies that are sampled for a turn.", ge=2, le=26)
    temperature: float = setting(1.0, "The candidates' sampling temperature.", gt=0)
    reasoning: bool = setting(True, "Learn to explain and score. Off, it learns to answer with one token.")
    max_tokens: int = setting(256, "The longest verdict of the distilled verifier.", ge=1)
    max_chars: int = setting(
        8000, "The most characters of an episode that it is shown. Tool results are cut first.", ge=500
    )

    def taught(self, harness: HarnessSettings) -> HarnessSettings:
        """The harness in which the teacher judges every pair, and always with its reasons."""
        shared = self.model_dump(include={"candidates", "temperature", "max_tokens", "max_chars"})
        by = {"endpoint": self.teacher} if self.teacher else {"by": "expert"}
        verify = VerifySettings.model_validate({"method": "pairs", **shared, **by})
        return harness.model_copy(update={"verify": verify, "attempts": None})
