"""A recipe: its sections, and the checks that span them."""

import math
from typing import Any, Self

from pydantic import Field, model_validator

from localrl.recipe.environments import EnvSettings, OwnAgentSettings, with_defaults_of_env
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.export import ExportSettings
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.improving import GateSettings, ImproveSettings
from localrl.recipe.model import AgentSettings, ModelSettings
from localrl.recipe.section import DEFAULT_LIMIT, MAY_CHANGE, NO_LIMIT, Section, all_settings, setting
from localrl.recipe.serving import TIERS, ServeSettings
from localrl.recipe.sft import DistillSettings, SftSettings, VerifierSettings
from localrl.recipe.stages import NO_TRAINING
from localrl.records import flattened

_PRODUCT_LIMITS: dict[tuple[str, ...], int] = {
    ("grpo.tasks_per_step", "grpo.group_size", "grpo.scaffolding.proposals"): 2**16,
    ("distill.steps", "distill.tasks_per_step"): DEFAULT_LIMIT,
    **{(f"{stage}.batch_size", f"{stage}.accumulation"): 2**16 for stage in ("sft", "verifier", "improve")},
}


class TrackerSettings(Section):
    """Copying a run's metrics to [experiment trackers](report.md#tensorboard-and-weights--biases)."""

    tensorboard: bool = setting(
        False, "Write TensorBoard's event files, in the run's `tensorboard` folder.", MAY_CHANGE
    )
    wandb: str | None = setting(None, "The Weights & Biases project to log to.", MAY_CHANGE, min_length=1)


class Recipe(Section):
    """A whole recipe. `model` is required, and a stage runs if its section is present."""

    seed: int = setting(
        0, "Seeds the adapter's initial weights, the order of tasks and sampling.", NO_LIMIT, ge=0, lt=2**32
    )
    model: ModelSettings
    env: EnvSettings | None = Field(None, discriminator="name")
    agent: AgentSettings = AgentSettings()
    harness: HarnessSettings = HarnessSettings()
    sft: SftSettings | None = None
    distill: DistillSettings | None = None
    grpo: GrpoSettings | None = None
    verifier: VerifierSettings | None = None
    eval: EvalSettings | None = None
    export: ExportSettings | None = None
    serve: ServeSettings | None = None
    gates: GateSettings = GateSettings()
    improve: ImproveSettings | None = None
    trackers: TrackerSettings = TrackerSettings()

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_env(cls, raw: Any) -> Any:
        return with_defaults_of_env(raw)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not any(getattr(self, name) for name in (*NO_TRAINING, "eval", "export", "serve")):
            raise ValueError("the recipe has no stage. Add an sft, grpo, eval or export section")
        playing: dict[str, object] = {"sft.demonstrations": self.sft and self.sft.demonstrations}
        playing |= {"grpo": self.grpo, "verifier": self.verifier, "eval": self.eval}
        playing["distill, which has no data"] = self.distill and not self.distill.data
        if self.env is None and (names := [name for name, used in playing.items() if used]):
            raise ValueError(f"env is not set, and is needed by {', '.join(names)}")
        scripted = self.sft and self.sft.demonstrations and not self.sft.teacher
        if scripted and self.env and (advice := self.env.missing_expert()):
            raise ValueError(f"sft.demonstrations needs someone to play them. {advice}")
        if self.grpo and self.grpo.asynchronous and not self.grpo.server and self.model.backend in ("unsloth", "vllm"):
            raise ValueError(
                f"the {self.model.backend} back end cannot sample while it trains. "
                "For grpo.asynchronous, set grpo.server or model.backend=transformers"
            )
        if self.model.chat_template and (self.model.backend in ("unsloth", "vllm") or (self.grpo and self.grpo.server)):
            raise ValueError(
                "model.chat_template trains the rows of its tokens, which Unsloth and vLLM cannot load. "
                "Set model.backend=transformers and grpo.server=null"
            )
        if self.env and self.agent.actions == "text" and self.env.needs_tool_calls(self.harness.mode != "off"):
            raise ValueError(
                f"in env.name={self.env.name}, text is the final answer, so calls need agent.actions=tools"
            )
        if self.grpo and self.grpo.scaffolding and not self.harness.scaffolds:
            raise ValueError("grpo.scaffolding learns scaffolds, and harness.scaffolds=false would not use them")
        if self.eval and not self.eval.temperature and self.harness.attempts and self.harness.attempts.best_of > 1:
            raise ValueError(
                "greedy episodes would all be the same. With attempts.best_of, set eval.temperature above 0"
            )
        return self

    @model_validator(mode="after")
    def _adds_nothing_to_an_agent(self) -> Self:
        harness = self.harness
        options = ("window", "check_before_finishing", "nudge_after", "skills", "verify", "attempts")
        used: dict[str, object] = {"harness.mode": harness.mode != "off"}
        used |= {f"harness.{name}": getattr(harness, name) for name in options}
        used |= {"grpo.scaffolding": self.grpo and self.grpo.scaffolding, "verifier": self.verifier}
        used["sft.scaffolds"] = self.sft and self.sft.scaffolds
        if isinstance(self.env, OwnAgentSettings) and (names := [name for name, value in used.items() if value]):
            raise ValueError(f"your agent writes its own prompts and runs its own loop, so {names[0]} cannot apply")
        return self

    @model_validator(mode="after")
    def _products_within_limits(self) -> Self:
        settings = flattened(self.model_dump())
        for keys, limit in _PRODUCT_LIMITS.items():
            factors = {key: settings[key] for key in keys if key in settings}
            if (product := math.prod(factors.values())) > limit:
                raise ValueError(f"{' times '.join(factors)} is {product:,}, which is over the limit of {limit:,}")
        return self

    @model_validator(mode="after")
    def _can_improve(self) -> Self:
        if self.improve and not self.eval:
            raise ValueError("improve promotes a model by its scores, so it needs an eval section")
        if self.improve and self.improve.expert:
            if not self.env or not self.env.expert_can_serve:
                raise ValueError("only the experts of household and alfworld can serve. Add a model to serve.pool")
            if self.serve and TIERS in (self.serve.tier, *(member.tier for member in self.serve.pool.values())):
                raise ValueError(f"improve.expert takes tier {TIERS}, which a model of the pool has")
        return self

    @model_validator(mode="after")
    def _replies_fit(self) -> Self:
        verify, editor, attempts = self.harness.verify, self.harness.consolidator, self.harness.attempts
        scaffolding = self.grpo.scaffolding if self.grpo else None
        limits = {
            "agent.max_reply_tokens": self.agent.max_reply_tokens,
            "grpo.scaffolding.max_tokens": scaffolding.max_tokens if scaffolding else 0,
            "verifier.max_tokens": self.verifier.max_tokens if self.verifier and self.verifier.reasoning else 0,
            "harness.verify.max_tokens": verify.max_tokens if verify and verify.is_written_here else 0,
            "harness.consolidator.max_tokens": editor.max_tokens if editor and not editor.endpoint else 0,
            "harness.attempts.summary_tokens": attempts.summary_tokens if attempts and attempts.retries else 0,
        }
        if long := [key for key, limit in limits.items() if limit >= self.model.max_length]:
            raise ValueError(f"{long[0]} must be less than model.max_length, to leave room for a prompt")
        return self


def keys_marked(mark: object) -> frozenset[str]:
    """The dotted keys of the settings that carry a mark."""
    return frozenset(key for key, field in all_settings(Recipe) if mark in field.metadata)
