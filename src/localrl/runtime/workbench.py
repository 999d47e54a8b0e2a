"""The parts that a recipe's stages share. Cheap ones are checked at once, and heavy ones load on first use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.data.conversations import Conversation, from_run
from localrl.envs.protocol import NO_VERDICT
from localrl.envs.registry import open_environment
from localrl.errors import InputError, suggest
from localrl.files import digest, fingerprint
from localrl.harness.experience import Experience
from localrl.models.base_weights import hub_revision, require_own_base
from localrl.models.source import ADAPTER_WEIGHTS, base_identity, load_tokenizer, read_adapter_config, trained_with
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.schema import Recipe
from localrl.records import Episode, Task
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.long_prompts import count_long_prompts
from localrl.rollout.requests import Agent
from localrl.rollout.spec import EpisodeSpec
from localrl.runs.folder import RunFolder
from localrl.runtime.auxiliary import AuxiliaryModels

if TYPE_CHECKING:
    from localrl.evaluation.grid import EvalModel
    from localrl.export.source import ExportSource
    from localrl.models.policy import Policy
    from localrl.train.actor import Actor


class Workbench:
    def __init__(
        self, recipe: Recipe, data_uses_tools: bool = False, adapted: bool = True, verifier: Path | None = None
    ) -> None:
        """It is not `adapted` where the model is an export or an endpoint. `verifier` is the run's own."""
        self.recipe = recipe
        self.auxiliary = AuxiliaryModels(recipe, (lambda: (self.policy, self.chat)) if adapted else None, verifier)
        self._adapted = adapted
        self.uses_tools = data_uses_tools or recipe.agent.actions == "tools"
        if recipe.model.adapter:
            read_adapter_config(Path(recipe.model.adapter))
        file = recipe.harness.experience_file
        self.experience = Experience.load(Path(file)) if file else Experience()
        """What the recipe starts from."""
        env = open_environment(recipe.env, recipe.agent.actions == "text") if recipe.env else None
        helpers = self.auxiliary.for_training(recipe.harness.consolidator)
        self.engine = (
            RolloutEngine(EpisodeSpec(env, recipe.agent, recipe.harness.in_training()), helpers) if env else None
        )
        """For training, so it has no verifier."""
        try:
            self._require_tasks()
            self._mention_idle_scaffolds()
        except InputError:
            self.close()
            raise

    def close(self) -> None:
        self.unload()
        if self.engine:
            self.engine.spec.env.close()

    @cached_property
    def chat(self) -> ChatFormat:
        recipe = self.recipe
        tokenizer, stops = load_tokenizer(recipe.model)
        chat = ChatFormat(tokenizer, recipe.agent.thinking, self.uses_tools, stops)
        if self.engine or recipe.sft or recipe.distill:
            chat.mention_added_tools()
        if self.engine:
            spec = self.engine.spec
            if spec.actions.tools and chat.parser is None:
                raise InputError(f"localrl cannot read the tool calls of {recipe.model.name}. Set agent.actions=text.")
            bare = Episode(Task("", ""), 1, spec.system, "task")
            needed = len(chat.prompt(bare.prompt, spec.actions.tools)) + recipe.agent.max_reply_tokens
            if needed > recipe.model.max_length:
                raise InputError(
                    f"model.max_length is {recipe.model.max_length}, "
                    f"but the instructions and one reply alone take {needed} tokens."
                )
            count_long_prompts(spec, chat, recipe.model.max_length)
        return chat

    @cached_property
    def policy(self) -> "Policy":
        from localrl.models.policy import Policy
        from localrl.preflight.backends import choose_backend
        from localrl.preflight.sharing import PROBE, choose_paths

        recipe, probe = self.recipe, self.chat.encode(PROBE)
        backend = choose_backend(recipe.model, recipe.grpo, recipe.eval) if self._adapted else "transformers"
        console.say(f"Loading {self.recipe.model.name}.")
        policy = Policy(self.recipe.model, self.recipe.seed, self._adapted, backend)
        choose_paths(policy, probe)
        precision = str(policy.dtype).removeprefix("torch.")
        console.say(f"It runs on {policy.device} in {precision}: the {backend} back end, the {policy.sampler} sampler.")
        return policy

    @property
    def actor(self) -> "Actor":
        from localrl.train.actor import Actor

        assert self.engine
        return Actor(self.policy, self.chat, self.engine, self.recipe.seed)

    def experience_in(self, run: RunFolder, model: str = "") -> Experience:
        """As the stage `model` left it. For a model that is no stage's, as the last finished stage did."""
        stages = run.trained_stages()
        return Experience.load(run.experience(model if model in stages else stages[-1])) if stages else self.experience

    def models_to_score(self, trained: dict[str, Path]) -> dict[str, Path | None]:
        """The adapter of each model that `eval.models` names and that exists. The base has none."""
        assert self.recipe.eval
        start = {"start": Path(self.recipe.model.adapter)} if self.recipe.model.adapter else {}
        existing: dict[str, Path | None] = {"base": None, **start, **trained}
        chosen: dict[str, Path | None] = {
            name: adapter for name, adapter in existing.items() if name in self.recipe.eval.models
        }
        if not chosen:
            raise InputError(f"eval.models names none of the models that there are: {', '.join(existing)}.")
        return chosen

    def unload(self) -> None:
        """Gives the policy's memory back."""
        self.auxiliary.unload()
        if "policy" in vars(self):
            from localrl.models.batch_limits import release

            vars(self).pop("policy").rest_engine()
            release()

    @contextmanager
    def running(self, adapter: Path | None) -> Iterator["Policy"]:
        """The policy with an adapter's weights, or with none."""
        self.policy.rest_engine()
        if adapter:
            self.policy.load(adapter)
        with nullcontext() if adapter or not self._adapted else self.policy.model.disable_adapter():
            yield self.policy

    def evaluator(self, harness: HarnessSettings, setting: str = "harness.verify.endpoint") -> RolloutEngine:
        """It plays under a harness, with the verifier that this names."""
        assert self.engine
        return self.engine.under(
            harness, self.auxiliary.for_evaluation(harness.verify, self.engine.spec.env.rate, setting)
        )

    def eval_model(self, name: str, adapter: Path | None) -> "EvalModel":
        """The model with an adapter, or with none."""
        from localrl.evaluation.grid import EvalModel

        @contextmanager
        def playing() -> Iterator[Agent]:
            from localrl.sampling.policy_sampler import PolicySampler

            assert self.recipe.eval
            with self.running(adapter) as policy:
                yield ModelAgent(
                    PolicySampler(policy),
                    self.chat,
                    self.recipe.agent,
                    self.recipe.model.max_length,
                    self.recipe.eval.temperature,
                )

        model = self.recipe.model
        weights = digest(adapter / ADAPTER_WEIGHTS) if adapter else None
        return EvalModel(
            name,
            fingerprint(base_identity(model), hub_revision(model.name), model.precision, weights),
            playing,
            self.evaluator,
            lambda: self.chat,
        )

    def score(self, eval_model: "EvalModel", experience: Experience) -> tuple[dict[str, Any], list[Episode]]:
        from localrl.evaluation.scores import evaluate

        assert self.recipe.eval and self.recipe.env
        engine = self.evaluator(self.recipe.harness)
        with eval_model.playing() as agent:
            score, episodes = evaluate(eval_model.name, engine, agent, experience, self.recipe.eval, self.recipe.seed)
        return score | {"env": self.recipe.env.model_dump(include={"name", "max_steps"})}, episodes

    def subject(
        self, adapter: Path, run: RunFolder | None, experience: Experience, data: Iterable[Conversation]
    ) -> "ExportSource":
        """An adapter, as something to export."""
        from localrl.export.source import ExportSource

        def conversations() -> Iterator[Conversation]:
            played = from_run(run, stage, self.engine.spec) if run and self.engine else ()
            return (one for pair in zip_longest(data, played) for one in pair if one)

        require_own_base(adapter, self.recipe.model.name)
        model = self.recipe.model.model_copy(update=trained_with(adapter) if run else {})
        recipe = self.recipe.model_copy(update={"model": model.model_copy(update={"adapter": str(adapter)})})
        subject = ExportSource(recipe, self.chat, conversations, engine=self.engine, experience=experience)
        stage = next((name for name in run.trained_stages() if run.adapter(name) == adapter), "") if run else ""
        if run and stage:
            subject.stage, subject.reference, subject.scores = stage, run.reference(stage), run.summary()["eval"]
        return subject

    def _mention_idle_scaffolds(self) -> None:
        if self.engine and self.experience.scaffolds:
            kinds = {task.kind for split in ("train", "seen", "unseen") for task in self.engine.spec.env.tasks(split)}
            for kind in self.experience.scaffolds.keys() - kinds:
                console.warn(f"No task is of the kind '{kind}', so its scaffold is not used. {suggest(kind, kinds)}")

    def _require_tasks(self) -> None:
        if self.engine is None:
            return
        recipe, env = self.recipe, self.engine.spec.env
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
