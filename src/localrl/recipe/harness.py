"""The settings of the harness."""

from typing import Any, Literal, Self

from pydantic import model_validator

from localrl.recipe.endpoints import EndpointSettings
from localrl.recipe.section import FILE, FOLDER, Limit, Section, setting

HarnessAction = Literal["track", "commit", "recall", "note"]


class ConsolidatorSettings(Section):
    """A model that reads recent episodes and edits the stored experience."""

    endpoint: EndpointSettings | None = setting(None, "Null means the base model, with the adapter off.")
    episodes: int = setting(6, "The most episodes of a batch that it reads, alternating wins and losses.", ge=1)
    entries: int = setting(30, "The most entries that it is shown and can edit.", ge=1)
    max_tokens: int = setting(512, "The longest reply of the base model.", ge=1)
    max_chars: int = setting(12000, "The most characters of those episodes that it is shown, in total.", ge=500)


class VerifySettings(Section):
    """Sampling several candidate actions, and having a verifier choose one."""

    candidates: int = setting(8, "Replies that are sampled for a turn.", ge=1, le=26)
    temperature: float = setting(
        1.0, "The temperature of every candidate but the first, which is the usual reply.", gt=0
    )
    method: Literal["listwise", "pointwise", "pairs", "pivots"] = setting(
        "pivots", "How the verifier compares the candidates."
    )
    pivots: int = setting(
        4, "With `pivots`, how many leaders of the first round are compared with all the others.", ge=1
    )
    reasoning: bool = setting(True, "Let the verifier explain and score. Off, it answers with one token.")
    only_irreversible: bool = setting(False, "Verify only where the usual reply cannot be undone.")
    reversible: list[str] = setting([], "Verbs and tools that can be undone, besides the environment's own.")
    by: Literal["policy", "endpoint", "adapter", "expert"] = setting("policy", "Who verifies.")
    endpoint: EndpointSettings | None = setting(None, "The verifier's address. It implies `by: endpoint`.")
    adapter: str | None = setting(
        None, "A distilled verifier's adapter. With `by: adapter`, null uses the one that this run trained.", FOLDER
    )
    max_tokens: int = setting(256, "The longest verdict of a local model.", ge=1)
    max_chars: int = setting(
        8000, "The most characters of an episode that it is shown. Tool results are cut first.", ge=500
    )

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
    """Giving a task several episodes."""

    best_of: int = setting(1, "Episodes of each task, of which the verifier picks one.", ge=1, le=26)
    retries: int = setting(0, "Further tries, each from a summary of the one before.", Limit(256), ge=0)
    summary_tokens: int = setting(128, "The longest summary.", ge=1)
    max_chars: int = setting(8000, "The most characters of an episode that are summarised.", ge=500)


class HarnessSettings(Section):
    """The [harness](harness.md): the workspace and the checks that surround the model."""

    mode: Literal["off", "always_on", "inline"] = setting(
        "inline", "Whether the model sees the [workspace](harness.md) never, always, or when it calls for it."
    )
    belief: bool = setting(True, "Keep track of the world's state, and offer `track`.")
    progress: bool = setting(True, "Keep a list of subgoals, and offer `commit`.")
    experience: bool = setting(True, "Keep knowledge between episodes, and offer `recall` and `note`.")
    without: list[HarnessAction] = setting([], "Harness actions to leave out.")
    window: int | None = setting(None, "Keep the task and this many recent turns. Null keeps all.", ge=1)
    older: Literal["drop", "shorten"] = setting(
        "drop", "What happens to turns outside the window. `shorten` keeps one line of each result."
    )
    check_before_finishing: bool = setting(False, "Answer the first final reply with a request to check it.")
    nudge_after: int | None = setting(None, "Tell the model when it has repeated the same steps this many times.", ge=2)
    skills: int = setting(
        0,
        "How many [solutions of similar tasks](harness.md#optional-features) to show. Above 0, wins are saved as "
        "solutions.",
        ge=0,
    )
    scaffolds: bool = setting(True, "Use the [scaffolds](scaffolds.md) stored in experience, if there are any.")
    experience_file: str | None = setting(None, "An `experience.json` or `experience.md` to start from.", FILE)
    capacity: int = setting(1000, "The most entries that experience holds.", ge=1)
    results: int = setting(3, "The most lines in an answer to `recall`.", ge=1)
    consolidator: ConsolidatorSettings | None = setting(
        None, "[A model that edits experience](harness.md#letting-a-model-edit-experience), after the built-in rules."
    )
    verify: VerifySettings | None = setting(
        None, "In evaluation and serving, [choose each action among candidates](verification.md)."
    )
    attempts: AttemptSettings | None = setting(
        None, "In evaluation, give a task [several episodes](verification.md#give-a-task-several-attempts)."
    )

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
