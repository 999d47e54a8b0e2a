"""The settings of the harness."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.section import Section

HarnessAction = Literal["track", "commit", "recall", "note"]


class ConsolidatorSettings(Section):
    endpoint: EndpointSettings | None = Field(None, description="Null means the base model, with the adapter off.")
    episodes: int = Field(6, ge=1, description="The most episodes of a batch that it reads, won and lost in turn.")
    entries: int = Field(30, ge=1, description="The most entries that it is shown and can edit.")
    max_tokens: int = Field(512, ge=1, description="The longest reply of the base model.")
    max_chars: int = Field(12000, ge=500, description="The most that is shown of those episodes together.")


class VerifySettings(Section):
    candidates: int = Field(8, ge=1, le=26, description="Replies that are sampled for a turn.")
    temperature: float = Field(1.0, gt=0, description="For every candidate but the first, which is the usual reply.")
    method: Literal["listwise", "pointwise", "pairs", "pivots"] = Field("pivots", description="How one is chosen.")
    pivots: int = Field(4, ge=1, description="The best on the ring, which meet all the others.")
    reasoning: bool = Field(True, description="Let the verifier explain and score. Off, it answers with one token.")
    only_irreversible: bool = Field(False, description="Verify only where the usual reply cannot be undone.")
    reversible: list[str] = Field([], description="Verbs and tools that can be undone, besides the environment's own.")
    by: Literal["policy", "endpoint", "adapter", "expert"] = Field("policy", description="The verifier.")
    endpoint: EndpointSettings | None = Field(None, description="The verifier's address. It implies `by: endpoint`.")
    adapter: str | None = Field(None, description="A distilled verifier. With `by: adapter`, null is the run's own.")
    max_tokens: int = Field(256, ge=1, description="The longest verdict of a local model.")
    max_chars: int = Field(8000, ge=500, description="The most of an episode that is shown. Results are cut first.")

    @property
    def is_written_here(self) -> bool:
        """Whether `max_tokens` applies."""
        return self.reasoning and self.by in ("policy", "adapter")

    @model_validator(mode="before")
    @classmethod
    def _implied_verifier(cls, raw: Any) -> Any:
        named = [name for name in ("endpoint", "adapter") if raw.get(name)] if isinstance(raw, dict) else []
        if len(named) == 2:
            raise ValueError("has both an endpoint and an adapter. Set one to null")
        return raw | {"by": named[0]} if named and raw.get("by", "policy") == "policy" else raw

    @model_validator(mode="after")
    def _one_verifier(self) -> Self:
        if self.by == "endpoint" and not self.endpoint:
            raise ValueError("by=endpoint needs an endpoint")
        if unused := [name for name in ("endpoint", "adapter") if getattr(self, name) and self.by != name]:
            raise ValueError(f"by={self.by} would not use the {unused[0]}. Set that to null")
        return self


class AttemptSettings(Section):
    best_of: int = Field(1, ge=1, le=26, description="Episodes of each task, of which the verifier picks one.")
    retries: int = Field(0, ge=0, description="Further tries, each from a summary of the one before.")
    summary_tokens: int = Field(128, ge=1, description="The longest summary.")
    max_chars: int = Field(8000, ge=500, description="The most of an episode that is summarised.")


class HarnessSettings(Section):
    mode: Literal["off", "always_on", "inline"] = Field("inline", description="How the workspace reaches the model.")
    belief: bool = Field(True, description="Offer belief, and `track`.")
    progress: bool = Field(True, description="Offer progress, and `commit`.")
    experience: bool = Field(True, description="Offer experience, with `recall` and `note`.")
    without: list[HarnessAction] = Field([], description="Single actions that are not offered.")
    window: int | None = Field(None, ge=1, description="Keep the task and this many recent turns. Null keeps all.")
    older: Literal["drop", "shorten"] = Field("drop", description="`shorten` keeps older turns, with one-line results.")
    check_before_finishing: bool = Field(False, description="Answer the first final reply with a request to check it.")
    nudge_after: int | None = Field(None, ge=2, description="Say so when the same steps have come this many times.")
    skills: int = Field(0, ge=0, description="Solutions of similar tasks to show. Above 0, wins are saved as such.")
    scaffolds: bool = Field(True, description="Play under the scaffolds that experience holds, if it has any.")
    experience_file: str | None = Field(None, description="An `experience.json` or `experience.md` to start from.")
    capacity: int = Field(1000, ge=1, description="The most entries that experience holds.")
    results: int = Field(3, ge=1, description="The most lines in an answer to `recall`.")
    consolidator: ConsolidatorSettings | None = Field(
        None, description="A model that edits experience, after the rules."
    )
    verify: VerifySettings | None = Field(None, description="In evaluation, choose each action among candidates.")
    attempts: AttemptSettings | None = Field(None, description="In evaluation, give a task several episodes.")

    @property
    def keeps_experience(self) -> bool:
        return self.mode != "off" and self.experience

    def in_training(self) -> "HarnessSettings":
        """A reply that a verifier chose is no sample of the policy, so it cannot be trained on as one."""
        return self.model_copy(update={"verify": None, "attempts": None})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.older == "shorten" and self.window is None:
            raise ValueError("older=shorten needs a window, to say which turns are older")
        if self.consolidator and not self.keeps_experience:
            raise ValueError("a consolidator edits experience, which is off")
        if self.attempts and self.attempts.best_of > 1 and not self.verify:
            raise ValueError("attempts.best_of needs a verifier to pick. Set verify, with candidates=1 for no more")
        return self
