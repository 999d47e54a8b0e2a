"""What every stage of a run has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from localrl.data.corpus import Corpus
from localrl.harness.experience import Experience
from localrl.recipe.schema import Recipe
from localrl.recipe.stages import POLICY_STAGES, STAGES
from localrl.runs.folder import RunFolder
from localrl.runtime.loading import Runtime, load_experience

if TYPE_CHECKING:
    from localrl.models.policy import Policy
    from localrl.train.grpo.distributed import ProcessGroup

Settings = TypeVar("Settings")


@dataclass
class Stage(ABC, Generic[Settings]):
    """One stage of a run, with its section of the recipe.

    Creating it writes nothing. Every `check` comes before any `run`, and loads no model.
    """

    name: str
    settings: Settings
    runtime: Runtime
    folder: RunFolder
    data: Corpus
    processes: "ProcessGroup | None" = None

    def __post_init__(self) -> None:
        """Raises if the recipe is wrong for the stage."""

    @abstractmethod
    def check(self) -> None:
        """Raises if the stage could not run, once the run folder is held."""

    def done(self) -> bool:
        """A training stage is done when its adapter exists. Evaluation and export skip finished parts as they run."""
        return self.name in self.folder.trained_stages()

    @abstractmethod
    def run(self) -> None: ...

    def policy(self) -> "Policy":
        """The policy, as the stages before this one left it."""
        earlier = [name for name in self.folder.trained_stages() if STAGES.index(name) < STAGES.index(self.name)]
        if earlier:
            self.runtime.policy.load(self.folder.adapter(earlier[-1]))
        return self.runtime.policy

    def experience(self, model: str = "") -> Experience:
        return load_experience(self.folder, self.runtime.experience, model)


def planned_adapters(recipe: Recipe, folder: RunFolder) -> dict[str, Path]:
    """By stage, where the recipe's training will leave the policy's adapters."""
    return {stage: folder.adapter(stage) for stage in POLICY_STAGES if getattr(recipe, stage)}
