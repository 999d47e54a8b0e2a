"""The settings of the quality gates, and of `localrl improve`."""

from typing import Self

from pydantic import Field, model_validator

from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.section import Section
from localrl.recipe.sft import CurriculumSettings, FitSettings, Sources


class GateSettings(Section):
    judge: EndpointSettings | None = Field(None, description="A model that judges and labels. Null leaves it to rules.")
    similarity: float = Field(0.9, ge=0.5, le=1, description="Conversations that are this alike are duplicates.")
    overlap: float = Field(0.8, ge=0.5, le=1, description="This much of each line of an evaluation task is a leak.")
    pass_score: float = Field(0.5, gt=0, le=1, description="Feedback of this score or more says the goal was reached.")
    keep_partial: bool = Field(True, description="Keep the sound start of a conversation that is partly usable.")
    require_goal: bool = Field(False, description="Keep only what feedback or the judge says reached its goal.")
    max_chars: int = Field(16000, ge=500, description="The most of a conversation that the judge is shown.")


class ImproveSettings(FitSettings):
    logs: Sources = Field([], description="Logs of `localrl serve`, or any other conversations, to learn from.")
    tasks: int = Field(256, ge=0, description="Training tasks that a round plays through the server.")
    examples: int = Field(256, ge=1, description="The most conversations that a round learns from.")
    temperature: float = Field(0.7, ge=0, description="For playing those tasks.")
    expert: bool = Field(False, description="Put the environment's scripted expert at the top of the pool.")
    floor: float = Field(0.4, gt=0, le=1, description="Each capability keeps this much of an even share. 1 is uniform.")
    significance: float = Field(
        0.1, gt=0, le=0.5, description="A gain counts if a one-sided sign test's p is at most this."
    )
    margin: float = Field(0.1, ge=0, le=1, description="The most that any capability's success may fall.")
    curriculum: CurriculumSettings | None = Field(CurriculumSettings(), description="Null shuffles the examples.")

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not self.tasks and not self.logs:
            raise ValueError("there is nothing to learn from. Set improve.tasks or improve.logs")
        return self
