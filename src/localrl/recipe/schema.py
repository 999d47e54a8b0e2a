"""Every recipe setting, with its default and its limits."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from localrl.recipe.endpoints import EndpointSettings, ServerSettings
from localrl.recipe.environments import EnvSettings, PromptsSettings, ToolsSettings, with_defaults_of_env
from localrl.recipe.fitting import CurriculumSettings, DistillSettings, FitSettings, Sources
from localrl.recipe.harness import HarnessSettings, VerifySettings
from localrl.recipe.improving import GateSettings, ImproveSettings
from localrl.recipe.scaffold import Scaffold
from localrl.recipe.section import Section
from localrl.recipe.serving import TIERS, ServeSettings

Stage = Literal["base", "start", "sft", "distill", "grpo"]
TITLES = {"sft": "SFT", "distill": "Distillation", "grpo": "GRPO"}
POLICY_STAGES = tuple(TITLES)
"""Those that leave an adapter for the policy, in order."""
NO_TRAINING = dict.fromkeys((*POLICY_STAGES, "verifier", "improve"))
"""The sections to take out of a recipe that is only to be played."""
Split = Literal["seen", "unseen"]


def written_out(value: Any) -> Any:
    """The mapping that a shorthand stands for: a list of reward names, or one number of tasks for both splits."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return {name: {} for name in value}
    return {"seen": value, "unseen": value} if isinstance(value, int) else value


Backend = Literal["transformers", "unsloth", "vllm"]


class ModelSettings(Section):
    name: str = Field(min_length=1, description="A Hugging Face model name, or a folder.")
    adapter: str | None = Field(None, description="A LoRA adapter folder to continue. Its own rank and alpha apply.")
    quantization: Literal["nf4", "none"] = Field("nf4", description="How the frozen base is stored.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The type that the base computes in. Adapters are always float32."
    )
    lora_rank: int = Field(16, ge=1, description="The rank of the adapter, which covers every linear layer.")
    lora_alpha: int = Field(32, ge=1, description="The adapter's output is scaled by alpha over rank.")
    max_length: int = Field(8192, ge=16, description="The most tokens in a prompt and its reply.")
    token_budget: int = Field(4096, ge=16, description="The most tokens in one forward pass of sampling or GRPO.")
    gradient_checkpointing: bool = Field(True, description="Recompute activations: less memory, more time.")
    optimizer: Literal["adamw", "adamw_8bit"] = Field(
        "adamw", description="For SFT and GRPO. The 8-bit one saves 6 bytes for each of the adapter's weights."
    )
    backend: Literal["auto", Backend] = Field("auto", description="What loads the model, and what samples from it.")
    memory_gib: float | None = Field(None, gt=0, description="The memory that a run plans for. Null is what is free.")
    unpack_gib: float = Field(
        2.0, ge=0, description="A base that takes no more than this is dequantized for a rollout."
    )
    share_prefixes: bool = Field(True, description="Compute shared context once, if the start-up check passes.")


class AgentSettings(Section):
    actions: Literal["text", "tools"] = Field("text", description="A line of text, or the model's own tool calls.")
    thinking: bool = Field(False, description="Let the model think before it acts. Its template must support it.")
    max_reply_tokens: int = Field(128, ge=1, description="A longer reply is cut off and counts as invalid.")
    max_invalid: int = Field(5, ge=1, description="This many invalid actions in a row end an episode.")
    parallel: int = Field(32, ge=1, description="Episodes that are played at once.")
    wait_for_games: bool | None = Field(
        None,
        description="Sample only while no game is busy, so that a run repeats exactly. Null goes by the environment.",
    )


class AsynchronousSettings(Section):
    ahead: int = Field(1, ge=0, description="The most steps that are played ahead of the one being trained.")
    fresh: int = Field(1, ge=0, description="A token that is at most this many steps old has its full weight.")
    decay: float = Field(0.5, ge=0, description="Each further step multiplies its weight by e to the minus this.")
    oldest: int = Field(4, ge=0, description="An older token has no weight.")

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.oldest < self.fresh:
            raise ValueError("oldest cannot be less than fresh")
        if self.oldest < self.ahead:
            raise ValueError("ahead cannot exceed oldest, or whole batches would be played for no weight")
        return self


class VerifierSettings(FitSettings):
    teacher: EndpointSettings | None = Field(None, description="Null means the environment's scripted expert.")
    episodes: int = Field(256, ge=1, description="Training tasks on which the teacher judges the policy's candidates.")
    test_episodes: int = Field(32, ge=1, description="Held-out tasks on which agreement with the teacher is measured.")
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


class RewardSettings(Section):
    """Further keys are the reward function's own settings."""

    model_config = ConfigDict(extra="allow")

    file: str | None = Field(None, description="A Python file that defines the function. Null means a bundled one.")
    weight: float = Field(1.0, description="Multiplies the function's result.")


class JudgeSettings(Section):
    endpoint: EndpointSettings | None = Field(None, description="Null means the base model, with the adapter off.")
    rules: str = Field("", description="What else counts as cheating in your tasks, in plain words.")
    threshold: float = Field(0.5, gt=0, lt=1, description="The base model vetoes when it is this sure of cheating.")
    max_chars: int = Field(16000, ge=500, description="The most of an episode that is shown. Results are cut first.")


class ScaffoldingSettings(Section):
    proposals: int = Field(3, ge=2, description="Scaffolds proposed for a task. Each, and the last one, gets a group.")
    credit: float = Field(1.0, ge=0, description="Multiplies a proposal's reward. At 0, proposing is not trained.")
    invalid: float = Field(0.1, ge=0, description="An invalid proposal earns this much less than the worst scaffold.")
    max_tokens: int = Field(128, ge=1, description="A longer proposal is cut off and counts as invalid.")


class GrpoSettings(Section):
    steps: int = Field(100, ge=1, description="Batches of rollouts.")
    tasks_per_step: int = Field(8, ge=1, description="Groups in a batch.")
    group_size: int = Field(8, ge=2, description="Rollouts of each task.")
    updates_per_step: int = Field(1, ge=1, description="Optimizer steps that a batch's groups are divided among.")
    learning_rate: float = Field(1e-5, gt=0, le=1, description="AdamW's rate at the first step.")
    schedule: Literal["constant", "linear"] = Field("constant", description="`linear` lowers the rate toward 0.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to this norm.")
    temperature: float = Field(1.0, gt=0, description="For sampling, and for the log-probs that are trained.")
    clip_low: float = Field(0.2, ge=0, lt=1, description="The probability ratio is clipped at 1 minus this.")
    clip_high: float = Field(0.28, ge=0, description="The probability ratio is clipped at 1 plus this.")
    kl: float = Field(0.0, ge=0, description="The weight of the KL from the policy that GRPO started with.")
    scale_advantages: bool = Field(False, description="Divide by the group's deviation, which cancels a call's price.")
    step_credit: float = Field(0.0, ge=0, description="The weight of step-level advantages.")
    discount: float = Field(0.95, gt=0, le=1, description="Discounts returns, for step-level advantages.")
    rewards: dict[str, RewardSettings] = Field(
        {"success": RewardSettings(), "harness_cost": RewardSettings()},
        min_length=1,
        description="Reward functions by name, each with its settings.",
    )
    protect_wins: bool = Field(True, description="In a group, any win outranks any loss, and quitting never pays.")
    asynchronous: AsynchronousSettings | None = Field(
        None, description="Play the next steps while this one is trained."
    )
    server: ServerSettings | None = Field(None, description="A vLLM server that samples the rollouts.")
    judge: JudgeSettings | None = Field(None, description="A frozen model that reads each win, and can only veto it.")
    scaffolding: ScaffoldingSettings | None = Field(None, description="Learn to propose scaffolds, and keep the best.")
    checkpoint_every: int = Field(1, ge=1, description="Steps between checkpoints.")
    max_hours: float | None = Field(None, gt=0, description="End GRPO within this time, and go on to the next stage.")
    validate_every: int | None = Field(None, ge=1, description="Steps between validations. The best step is kept.")
    max_sampler_gap: float | None = Field(
        None, gt=0, description="Stop if the sampler's log-probs are this far off. Null goes by the precision."
    )

    @property
    def rollouts_a_task(self) -> int:
        return self.group_size * (self.scaffolding.proposals + 1 if self.scaffolding else 1)

    @field_validator("rewards", mode="before")
    @classmethod
    def _names_alone(cls, value: Any) -> Any:
        if isinstance(value, dict) and (bare := [name for name, settings in value.items() if settings is None]):
            raise ValueError(f"'{bare[0]}' has no settings. Write '{bare[0]}: {{}}' for its defaults")
        return written_out(value) if isinstance(value, list) else value

    @model_validator(mode="after")
    def _enough_groups(self) -> Self:
        if self.updates_per_step > self.tasks_per_step:
            raise ValueError("updates_per_step cannot exceed tasks_per_step, since a group is never divided")
        return self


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


class ExportSettings(Section):
    to: list[str] = Field(["gguf"], min_length=1, description="The builds: presets by name, or YAML files of your own.")
    merge_base: Literal["auto", "original", "dequantized"] = Field(
        "auto", description="The weights that the adapter is added to. `auto` takes whichever measures nearer."
    )
    check: bool = Field(True, description="Load each build and compare it with the trained model.")
    enforce_kl: bool = Field(True, description="Fail a build whose KL is over its limit. Off, KL is only reported.")
    check_tokens: int = Field(2048, ge=64, description="How many tokens of the run's own prompts the check reads.")
    play: int = Field(0, ge=0, description="Evaluation tasks that the check plays with each build.")
    ollama_name: str | None = Field(None, description="Register the Ollama build under this name, in a running Ollama.")
    hub_repo: str | None = Field(None, description="Push to this Hugging Face repository. A new one is private.")
    converter: str | None = Field(None, description="A llama.cpp source folder. Null fetches the matching one, once.")

    @field_validator("to", mode="before")
    @classmethod
    def _with_commas(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value

    @field_validator("ollama_name")
    @classmethod
    def _model_name(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(
            r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", value, re.ASCII
        ):
            raise ValueError("must be a name such as my-agent or my-agent:v2")
        return value


class Recipe(Section):
    seed: int = Field(0, ge=0, lt=2**32, description="Decides the adapter's start, the order of tasks and sampling.")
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

    @property
    def teacher_model(self) -> ModelSettings:
        """Distillation's teacher is run as the student is."""
        assert self.distill
        return self.model.model_copy(update=self.distill.teacher.model_dump() | {"gradient_checkpointing": False})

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
        if self.env and self.grpo and self.grpo.validate_every and not self.env.validation_tasks:
            raise ValueError("grpo.validate_every needs tasks that are not trained on. Set env.validation_tasks")
        scripted = self.sft and self.sft.demonstrations and not self.sft.teacher
        if scripted and isinstance(self.env, ToolsSettings) and not self.env.expert:
            raise ValueError("sft.demonstrations needs someone to play them. Set env.expert or sft.teacher")
        if scripted and isinstance(self.env, PromptsSettings):
            raise ValueError("sft.demonstrations needs someone to play them. Set sft.teacher, or use sft.data")
        if self.grpo and self.grpo.asynchronous and not self.grpo.server and self.model.backend in ("unsloth", "vllm"):
            raise ValueError(
                f"the {self.model.backend} back end cannot sample while it trains. "
                "For grpo.asynchronous, set grpo.server or model.backend=transformers"
            )
        name = self.env.name if self.env else ""
        if self.agent.actions == "text" and (name == "terminal" or (name == "prompts" and self.harness.mode != "off")):
            raise ValueError(f"in env.name={name}, text is the final answer, so calls need agent.actions=tools")
        if self.grpo and self.grpo.scaffolding and not self.harness.scaffolds:
            raise ValueError("grpo.scaffolding learns scaffolds, and harness.scaffolds=false would not use them")
        if self.eval and not self.eval.temperature and self.harness.attempts and self.harness.attempts.best_of > 1:
            raise ValueError(
                "greedy episodes would all be the same. With attempts.best_of, set eval.temperature above 0"
            )
        return self

    @model_validator(mode="after")
    def _can_improve(self) -> Self:
        if self.improve and not self.eval:
            raise ValueError("improve promotes a model by its scores, so it needs an eval section")
        if self.improve and self.improve.expert:
            if not self.env or self.env.name not in ("household", "alfworld"):
                raise ValueError("only the experts of household and alfworld can serve. Add a model to serve.pool")
            if self.serve and TIERS in (self.serve.tier, *(member.tier for member in self.serve.pool.values())):
                raise ValueError(f"improve.expert takes tier {TIERS}, which a model of the pool has")
        return self

    @model_validator(mode="after")
    def _room_for_prompts(self) -> Self:
        verify, editor = self.harness.verify, self.harness.consolidator
        limits = {
            "agent.max_reply_tokens": self.agent.max_reply_tokens,
            "grpo.scaffolding.max_tokens": self.grpo.scaffolding.max_tokens
            if self.grpo and self.grpo.scaffolding
            else 0,
            "verifier.max_tokens": self.verifier.max_tokens if self.verifier and self.verifier.reasoning else 0,
            "harness.verify.max_tokens": verify.max_tokens if verify and verify.is_written_here else 0,
            "harness.consolidator.max_tokens": editor.max_tokens if editor and not editor.endpoint else 0,
        }
        if long := [key for key, limit in limits.items() if limit >= self.model.max_length]:
            raise ValueError(f"{long[0]} must be less than model.max_length, to leave room for a prompt")
        return self
