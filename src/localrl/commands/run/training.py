"""The stages that train. Each imports torch only when it needs it, so that bad input is refused at once."""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from localrl import console
from localrl.commands.run.stage import Settings, Stage
from localrl.data.conversations import conversations_of
from localrl.data.examples import check_proposal_limit, check_reply_limit, proposal_examples, tokenize
from localrl.data.gates.overlap import Overlap
from localrl.data.held_out import HeldOut
from localrl.files import staged
from localrl.harness.experience import Experience
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.sft import DistillSettings, SftSettings, VerifierSettings
from localrl.rewards.combined import Rewards
from localrl.rewards.judge import base_judge, endpoint_judge
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.demonstrations import demonstrate
from localrl.rollout.requests import Agent
from localrl.runtime.auxiliary import load_auxiliary, require_teacher
from localrl.runtime.local_teacher import is_local, unload_teacher
from localrl.train.grpo.advantages import load_estimator

if TYPE_CHECKING:
    from localrl.models.policy import Policy, Weights
    from localrl.train.distill.dataset import DistillDataset


class _PolicyStage(Stage[Settings]):
    """A stage that trains the policy's adapter."""

    def _begin(self) -> "Policy":
        """The policy to train, whose back end it records."""
        from localrl.preflight.stopping import require_trained_stop

        require_trained_stop(policy := self.policy(), self.runtime.chat)
        with self.folder.editing_summary() as summary:
            summary.backend = {"name": policy.backend, "sampler": policy.sampler, "trees": policy.shares_prefixes}
            summary.base = policy.base
        return policy

    def _held_out(self, data: list[str]) -> Overlap:
        """The tasks to keep out of the training data."""
        return HeldOut(self.runtime.env if data else None, self.runtime.recipe.gates.overlap)

    def _undo_if_worse(self, start: "Weights", experience: Experience) -> None:
        """Goes back to `start` if validation is clearly worse now. Both models recall the same experience."""
        from localrl.train.validation import Validator, clearly_better, describe

        runtime, folder = self.runtime, self.folder
        if not runtime.env or not runtime.env.has_verdict:
            return
        validator = Validator(runtime.env, runtime.recipe.eval, runtime.recipe.seed)
        if not validator.tasks:
            return
        with runtime.policy.using(start):
            before = validator.score(runtime.actor, experience)
        if not before["success"] and not before["score"]:  # There is nothing to lose.
            return
        after = validator.score(runtime.actor, experience)
        if undone := clearly_better(before, after):
            with staged(folder.undone_adapter(self.name)) as scratch:
                runtime.policy.save(scratch)
                runtime.chat.tokenizer.save_pretrained(scratch)
            runtime.policy.set_weights(start)
        kept = before if undone else after
        folder.record_validation(self.name, validator.evidence, describe(kept), describe(after), undone)


class SftStage(_PolicyStage[SftSettings]):
    """Supervised fine-tuning, on the recipe's data and on a teacher's demonstrations."""

    def __post_init__(self) -> None:
        self._teacher: Agent | None = None
        if self.runtime.env and self.settings.teacher:
            from localrl.rollout.agents.endpoint import EndpointAgent

            self._teacher = EndpointAgent(self.settings.teacher, key_setting="sft.teacher.api_key_env")

    def check(self) -> None:
        max_length = self.runtime.recipe.model.max_length
        self._examples = self.data.examples(self.runtime.chat, max_length, self._held_out(self.settings.data))
        unload_teacher(self.settings.teacher)  # Before the free memory is measured.

    def run(self) -> None:
        runtime, settings, folder, examples = self.runtime, self.settings, self.folder, self._examples
        experience = self._demonstrate() if settings.demonstrations else runtime.experience
        with folder.timed("sft"):
            from localrl.preflight.longest import try_longest_sft
            from localrl.train.sft import largest_batch, train_sft

            if runtime.policy.device.type == "cuda":
                try_longest_sft(runtime.policy, largest_batch(runtime.policy, examples, settings))
            experience.publish(folder.experience("sft"))
            policy, tokenizer, seed = self._begin(), runtime.chat.tokenizer, runtime.recipe.seed
            validate = partial(self._undo_if_worse, policy.weights(), experience)
            train_sft(policy, tokenizer, examples, settings, seed, folder, "sft", settings.curriculum, validate)

    def _demonstrate(self) -> Experience:
        """Adds the teacher's wins to the examples, and returns the experience that it gathered."""
        recipe, chat, engine, settings = self.runtime.recipe, self.runtime.chat, self.runtime.engine, self.settings
        teacher, start = self._teacher or ExpertAgent(engine.spec, mistakes=True), self.runtime.experience
        if is_local(settings.teacher) and recipe.model.backend in ("auto", "transformers"):
            self.runtime.unload()  # The teacher needs the GPU first. vLLM could not be started again.
        with self.folder.timed("demonstrations"):
            episodes, experience = demonstrate(engine, teacher, start, settings, recipe.seed, self.folder.episodes)
            unload_teacher(settings.teacher)
            won = [one for episode in episodes if episode.won for one in conversations_of(episode, engine.spec)]
            demonstrated = tokenize(won, chat, recipe.model.max_length, self.data.predictor)
            if scaffolds := settings.scaffolds:
                tools, longest = engine.spec.actions.tools, recipe.model.max_length
                self._examples.extend(proposal_examples(episodes, scaffolds, tools, chat, longest, recipe.seed))
        check_reply_limit(demonstrated, recipe.agent.max_reply_tokens)
        self._examples.extend(demonstrated)
        return experience


class DistillStage(_PolicyStage[DistillSettings]):
    """On-policy distillation from a larger model with the same vocabulary."""

    _dataset: "DistillDataset"

    def check(self) -> None:
        from localrl.train.distill.dataset import ConversationDataset, TaskDataset

        settings, recipe, chat = self.settings, self.runtime.recipe, self.runtime.chat
        require_teacher(settings.teacher_model(recipe.model), recipe.model.name, chat)
        if settings.data:
            held_out, max_length = self._held_out(settings.data), recipe.model.max_length
            self._dataset = ConversationDataset(settings, recipe.agent, max_length, chat, held_out, recipe.seed)
        else:
            self._dataset = TaskDataset(settings, chat, self.runtime.engine, recipe.seed)

    def run(self) -> None:
        from localrl.models.batch_limits import release
        from localrl.train.distill.trainer import DistillTrainer

        chat, teacher = self.runtime.chat, self.settings.teacher_model(self.runtime.recipe.model)
        with self.folder.timed("distill"):
            policy = self._begin()
            validate = partial(self._undo_if_worse, policy.weights(), self.experience())
            console.say(f"Loading the teacher, {teacher.name}.")
            trainer = DistillTrainer(
                policy, load_auxiliary(teacher, chat), self._dataset, self.experience(), self.settings
            )
            trainer.train(self.folder, chat, validate)
        del trainer  # It holds the teacher.
        release()


class GrpoStage(_PolicyStage[GrpoSettings]):
    """Reinforcement learning on the environment's training tasks."""

    def __post_init__(self) -> None:
        load_estimator(self.settings)
        self._rewards = Rewards(self.settings, self.runtime.engine.spec.env)

    def check(self) -> None:
        settings = self.settings
        self._judge = endpoint_judge(settings.judge) if settings.judge and settings.judge.endpoint else None
        if (sft := self.runtime.recipe.sft) and settings.scaffolding:
            check_proposal_limit(sft.scaffolds, self.runtime.chat, settings.scaffolding.max_tokens)

    def check_sampler(self, patience: float = math.inf) -> None:
        """Checks a server or an asynchronous sampler against the policy, which it loads."""
        from localrl.preflight.agreement import require_sampler
        from localrl.preflight.sharing import PROBE

        if server := self.settings.server:
            server = server.model_copy(update={"patience": min(server.patience, patience)})
        require_sampler(self.runtime.policy, self.runtime.chat.encode(PROBE), server)

    def run(self) -> None:
        from localrl.train.grpo.trainer import GrpoTrainer

        runtime, settings, judge = self.runtime, self.settings, self._judge
        if settings.judge and not judge:
            judge = base_judge(settings.judge, runtime.policy, runtime.chat)
        with self.folder.timed("grpo"):
            self._begin()
            GrpoTrainer(
                runtime.actor, settings, self._rewards, self.experience(), runtime.recipe.eval, judge, self.processes
            ).train(self.folder, self.check_sampler)


class VerifierStage(Stage[VerifierSettings]):
    """Distils a teacher's choices among the trained policy's replies into an adapter of its own."""

    def check(self) -> None:
        self._teacher = self.runtime.evaluator(self.settings.taught(self.runtime.recipe.harness), "verifier.teacher")
        unload_teacher(self.settings.teacher)  # It has just been asked whether it answers.

    def done(self) -> bool:
        return self.folder.summary().verifier is not None

    def run(self) -> None:
        from localrl.preflight.longest import try_longest_sft
        from localrl.train.sft import largest_batch, train_sft
        from localrl.train.verifier import VerifierDataset

        runtime, folder, settings = self.runtime, self.folder, self.settings
        with folder.timed("verifier"):
            policy = self.policy()
            dataset = VerifierDataset(replace(runtime.actor, engine=self._teacher), settings)
            episodes, held_out = dataset.collect(self.experience(), folder)
            unload_teacher(settings.teacher)
            with policy.using(policy.weights()):  # The policy gets its own weights back.
                if not folder.adapter("verifier").is_dir():
                    examples = dataset.examples(episodes)
                    if policy.device.type == "cuda":
                        try_longest_sft(policy, largest_batch(policy, examples, settings))
                    train_sft(
                        policy, runtime.chat.tokenizer, examples, settings, runtime.recipe.seed, folder, "verifier"
                    )
                policy.load(folder.adapter("verifier"))
                after = dataset.measure(held_out)
            result = {"before": dataset.measure(held_out), "after": after}
        with folder.editing_summary() as summary:
            summary.verifier = result
