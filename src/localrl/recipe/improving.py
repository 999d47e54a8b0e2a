"""The settings of the quality gates, and of `localrl improve`."""

from typing import Self

from pydantic import model_validator

from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.section import DATA, Limit, Section, setting
from localrl.recipe.sft import CurriculumSettings, FitSettings, Sources


class GateSettings(Section):
    """The [quality filters](improving.md#filter-data-with-quality-gates) that training conversations must pass."""

    judge: EndpointSettings | None = setting(
        None, "A model that judges and labels conversations. Null uses rules alone."
    )
    similarity: float = setting(0.9, "Conversations that are this alike are duplicates.", ge=0.5, le=1)
    overlap: float = setting(
        0.8, "A conversation leaks an evaluation task if it has this share of each of the task's lines.", ge=0.5, le=1
    )
    pass_score: float = setting(0.5, "Feedback of this score or more says the goal was reached.", gt=0, le=1)
    keep_partial: bool = setting(True, "Keep the valid start of a conversation whose later part is unusable.")
    require_goal: bool = setting(False, "Keep only conversations that reached their goal, by feedback or the judge.")
    max_chars: int = setting(16000, "The most characters of a conversation that the judge is shown.", ge=500)


class ImproveSettings(FitSettings):
    """The [rounds](improving.md#rounds) of `localrl improve`. It needs an `eval` section."""

    logs: Sources = setting([], "Logs of `localrl serve`, or any other conversations, to learn from.", DATA)
    tasks: int = setting(256, "Training tasks that a round plays through the server.", Limit(10**6), ge=0)
    examples: int = setting(256, "The most conversations that a round learns from.", ge=1)
    temperature: float = setting(0.7, "The sampling temperature for those tasks.", ge=0)
    expert: bool = setting(False, "Put the scripted expert of `household` or `alfworld` in tier 4 of the pool.")
    floor: float = setting(
        0.4,
        "A kind of task gets at least this fraction of an equal share of a round's examples.",
        gt=0,
        le=1,
    )
    significance: float = setting(0.1, "A gain counts if a one-sided sign test's p is at most this.", gt=0, le=0.5)
    margin: float = setting(
        0.1,
        "The most that a capability's success rate may fall. Above 0, losing one task is always allowed.",
        ge=0,
        le=1,
    )
    curriculum: CurriculumSettings | None = setting(
        CurriculumSettings(), "Order the examples from easy to hard. Null shuffles them."
    )

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not self.tasks and not self.logs:
            raise ValueError("there is nothing to learn from. Set improve.tasks or improve.logs")
        return self
