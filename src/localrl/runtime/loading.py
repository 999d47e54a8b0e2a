"""Loads what a recipe describes. Cheap parts are checked at once, and heavy ones load on first use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.chat.thoughts import preserve_thinking
from localrl.envs.agent.env import AgentEnv
from localrl.envs.protocol import NO_VERDICT, Environment
from localrl.envs.registry import open_environment
from localrl.errors import InputError, suggest
from localrl.harness.experience import Experience
from localrl.models.source import load_tokenizer, read_adapter_config
from localrl.recipe.environments import GradedSettings
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.model import AgentSettings, ModelSettings
from localrl.recipe.schema import Recipe
from localrl.records import Episode, Task
from localrl.rewards.rubric import RubricGrader
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.long_prompts import count_long_prompts
from localrl.rollout.spec import EpisodeSpec
from localrl.runs.folder import RunFolder
from localrl.runtime.auxiliary import AuxiliaryModels

if TYPE_CHECKING:
    from localrl.models.policy import Policy
    from localrl.sampling.protocol import Sampler
    from localrl.train.actor import Actor


class Runtime(AbstractContextManager["Runtime"]):
    """Holds a recipe's rollout engine and starting experience, and its chat format and policy once they are used.

    `adapted=False` loads no LoRA adapter. `verifier` is where the run has, or will have, its distilled verifier.
    """

    def __init__(
        self, recipe: Recipe, data_uses_tools: bool = False, adapted: bool = True, verifier: Path | None = None
    ) -> None:
        self.recipe, self._adapted = recipe, adapted
        self.uses_tools = data_uses_tools or recipe.agent.actions == "tools"
        local = (lambda: (self.policy, self.chat)) if adapted else None
        self.auxiliary = AuxiliaryModels(recipe.agent, recipe.model.max_length, recipe.verifier, local, verifier)
        if recipe.model.adapter:
            read_adapter_config(Path(recipe.model.adapter))
        file = recipe.harness.experience_file
        self.experience = Experience.load(Path(file)) if file else Experience()
        grader = recipe.env.grader if isinstance(recipe.env, GradedSettings) else None
        self.grader = RubricGrader(grader) if grader else None
        self.env = open_environment(recipe.env, recipe.agent.actions == "text", self.grader) if recipe.env else None
        if self.env:
            try:
                _require_tasks(recipe, self.engine.spec.env)
                _warn_of_unused_scaffolds(self.experience, self.env)
            except InputError:
                self.close()
                raise

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.unload()
        if self.env:
            self.env.close()

    def unload(self) -> None:
        """Frees the models' memory."""
        self.auxiliary.unload()
        if "policy" in vars(self):
            from localrl.models.batch_limits import release

            vars(self).pop("policy").rest_engine()
            release()

    @cached_property
    def engine(self) -> RolloutEngine:
        """The engine for training, which has no verifier."""
        if self.env is None:
            raise InputError("There are no tasks to play, as the recipe has no env section.")
        spec = EpisodeSpec(self.env, self.recipe.agent, self.recipe.harness.in_training())
        return RolloutEngine(spec, self.auxiliary.for_training(self.recipe.harness.consolidator))

    @cached_property
    def chat(self) -> ChatFormat:
        recipe = self.recipe
        chat = load_chat(
            recipe.model, recipe.agent, self.uses_tools, quiet=not (self.env or recipe.sft or recipe.distill)
        )
        if self.env:
            _require_playable(self.engine.spec, chat, recipe.model)
        return chat

    @cached_property
    def policy(self) -> "Policy":
        return load_policy(self.recipe, self.chat, self._adapted)

    @property
    def actor(self) -> "Actor":
        from localrl.train.actor import Actor

        return Actor(self.policy, self.chat, self.engine, self.recipe.seed)

    @contextmanager
    def running(self, adapter: Path | None) -> Iterator["Policy"]:
        """The policy with an adapter's weights, or with none."""
        self.policy.rest_engine()
        if adapter:
            self.policy.load(adapter)
        with nullcontext() if adapter or not self._adapted else self.policy.model.disable_adapter():
            yield self.policy

    def evaluator(self, harness: HarnessSettings, setting: str = "harness.verify.endpoint") -> RolloutEngine:
        """An engine that plays under `harness`, with the verifier that it names."""
        return self.engine.under(
            harness, self.auxiliary.for_evaluation(harness.verify, self.engine.spec.env.rate, setting)
        )


def load_chat(model: ModelSettings, agent: AgentSettings, tools: bool, quiet: bool = False) -> ChatFormat:
    """Unless `quiet`, it says so where the chat template had to be given tools, or cannot turn thinking off."""
    tokenizer, stops = load_tokenizer(model)
    chat = ChatFormat(tokenizer, agent.thinking, tools, stops, bool(agent.ollama_form))
    if agent.preserve_thinking:
        preserve_thinking(chat)
    if not quiet:
        chat.mention_added_tools()
        if chat.always_thinks and not agent.thinking:
            console.say(f"{model.name} always thinks first. Leave room for that in agent.max_reply_tokens.")
    return chat


def load_policy(recipe: Recipe, chat: ChatFormat, adapted: bool) -> "Policy":
    from localrl.models.policy import Policy
    from localrl.preflight.backends import choose_backend
    from localrl.preflight.fallback_cost import mention_plain_path
    from localrl.preflight.sharing import PROBE, choose_paths

    backend = choose_backend(recipe) if adapted else "transformers"
    console.say(f"Loading {recipe.model.name}.")
    policy = Policy(recipe.model, recipe.seed, adapted, backend, chat.control_ids if recipe.model.chat_template else ())
    policy.limits.cached_tokens = recipe.agent.parallel * recipe.model.max_length
    choose_paths(policy, chat.encode(PROBE))
    precision = str(policy.dtype).removeprefix("torch.")
    console.say(f"It runs on {policy.device} in {precision}: the {backend} back end, the {policy.sampler} sampler.")
    mention_plain_path(policy, chat, recipe)
    return policy


@contextmanager
def load_gguf(path: Path, max_length: int, agent: AgentSettings, tools: bool) -> Iterator[tuple["Sampler", ChatFormat]]:
    from localrl.models.gguf import GgufModel
    from localrl.sampling.llama_cpp import LlamaCppSampler

    with closing(GgufModel(path, max_length)) as model:
        chat = ChatFormat(model.tokenizer, agent.thinking, tools, model.tokenizer.stop_ids, bool(agent.ollama_form))
        yield LlamaCppSampler(model), chat


def load_experience(run: RunFolder, start: Experience, model: str = "") -> Experience:
    """As the stage `model` left it, or else as the last finished stage did. Before any has finished, it is `start`."""
    stages = run.trained_stages()
    return Experience.load(run.experience(model if model in stages else stages[-1])) if stages else start


def _require_playable(spec: EpisodeSpec, chat: ChatFormat, model: ModelSettings) -> None:
    if isinstance(spec.env, AgentEnv):  # Its prompts are unknown until it runs.
        if chat.parser is None:
            raise InputError(f"localrl cannot read the tool calls of {model.name}, so your agent could not use it.")
        return
    if spec.actions.tools and chat.parser is None:
        raise InputError(f"localrl cannot read the tool calls of {model.name}. Set agent.actions=text.")
    bare = Episode(Task("", ""), 1, spec.system, "task")
    if (needed := len(chat.prompt(bare.prompt, spec.actions.tools)) + spec.agent.max_reply_tokens) > model.max_length:
        raise InputError(
            f"model.max_length is {model.max_length}, but the instructions and one reply alone take {needed} tokens."
        )
    count_long_prompts(spec, chat, model.max_length)


def _warn_of_unused_scaffolds(experience: Experience, env: Environment) -> None:
    if experience.scaffolds:
        kinds = {task.kind for split in ("train", "seen", "unseen") for task in env.tasks(split)}
        for kind in experience.scaffolds.keys() - kinds:
            console.warn(f"No task is of the kind '{kind}', so its scaffold is not used. {suggest(kind, kinds)}")


def _require_tasks(recipe: Recipe, env: Environment) -> None:
    """Checks that the environment has the tasks that each stage of the recipe needs."""
    demonstrations = recipe.sft and recipe.sft.demonstrations
    distilled = recipe.distill and not recipe.distill.data
    gathered = recipe.improve and recipe.improve.tasks
    if (recipe.grpo or recipe.verifier or demonstrations or distilled or gathered) and not env.tasks("train"):
        raise InputError("The environment has no 'train' tasks. Check its data, and env.validation_tasks.")
    if recipe.sft and (mixture := recipe.sft.mixture):
        kinds = {task.kind for task in env.tasks("train")}
        if unknown := sorted(mixture.keys() - kinds):
            raise InputError(f"sft.mixture: no task is of the kind '{unknown[0]}'. {suggest(unknown[0], kinds)}")
        if not any(mixture.get(kind, 1) for kind in kinds):
            raise InputError("sft.mixture gives every kind of task a weight of 0.")
    if (recipe.verifier or distilled) and not (env.tasks("seen") or env.tasks("unseen")):
        measured = "A verifier" if recipe.verifier else "Distillation"
        raise InputError(f"{measured} is measured on held-out tasks, and the environment has none.")
    wanted = [split for split, count in recipe.eval.tasks.items() if count] if recipe.eval else []
    if recipe.env and not recipe.env.has_both_splits and len(wanted) == 2:
        wanted = [split for split in wanted if env.tasks(split)] or wanted
    if empty := [split for split in wanted if not env.tasks(split)]:
        advice = f"eval.tasks.{empty[0]}=0" if len(wanted) > len(empty) else "eval=null, or give it some"
        raise InputError(f"The environment has no '{empty[0]}' tasks. Set {advice}.")
    if recipe.sft and demonstrations and not recipe.sft.teacher and not env.has_expert:
        raise InputError("sft.demonstrations needs someone to play them. Write `expert`, or set sft.teacher.")
    needs: dict[str, object] = {"eval": recipe.eval, "sft.demonstrations": demonstrations}
    if not env.has_verdict and (needy := [name for name, used in needs.items() if used]):
        raise InputError(f"{needy[0]} needs episodes that can be won. {NO_VERDICT}")
