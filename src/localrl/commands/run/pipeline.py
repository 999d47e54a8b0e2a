"""A recipe's stages, in order. Each is skipped if the run folder already has its result.

Modules that import torch are imported by the stage that needs them, so that bad input is refused at once.
"""

import math
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localrl import console
from localrl.commands.run.eval_stage import EvalStage
from localrl.commands.run.export_stage import ExportStage
from localrl.data.conversations import from_episode
from localrl.data.corpus import Corpus, any_tools
from localrl.data.examples import Example, check_proposal_limit, check_reply_limit, proposal_examples, tokenize
from localrl.data.gates.overlap import Overlap
from localrl.data.held_out import openings
from localrl.data.spool import Spool
from localrl.errors import CheckError, InputError, RunError
from localrl.files import staged
from localrl.harness.experience import Experience
from localrl.models.source import require_plain_lora
from localrl.recipe.schema import Recipe
from localrl.recipe.sft import SftSettings, VerifierSettings
from localrl.recipe.smoke import rehearsal
from localrl.recipe.stages import POLICY_STAGES
from localrl.report.writing import write_or_warn
from localrl.rewards.combined import Rewards
from localrl.rewards.judge import Judge, base_judge, endpoint_judge
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.demonstrations import demonstrate
from localrl.rollout.requests import Agent
from localrl.rollout.spec import EpisodeSpec
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_metrics
from localrl.runs.trackers import require_trackers
from localrl.runtime.eval_models import require_known_base
from localrl.runtime.workbench import Workbench
from localrl.train.grpo.advantages import load_estimator

if TYPE_CHECKING:
    from localrl.models.policy import Weights
    from localrl.train.distill.dataset import DistillDataset
    from localrl.train.grpo.distributed import ProcessGroup

_PATIENCE_AT_FIRST = 20
"""Seconds to wait for a server, while someone is still watching."""
_PROCESSES = int(os.environ.get("WORLD_SIZE") or 1)
"""Read once, as joining the others clears it."""


def run_recipe(recipe: Recipe, out: Path, home: Path | None = None, *, name_problems: bool = False) -> dict[str, Any]:
    """Returns the summary. `home` is a folder of several runs that this is one of.

    `name_problems` warns of what the report finds wrong, which is no news in a rehearsal or a check.
    """
    if not any(getattr(recipe, name) for name in (*POLICY_STAGES, "verifier", "eval", "export")):
        raise InputError("The recipe has no stage to run. Add an sft, grpo, eval or export section.")
    folder, processes = RunFolder(out), _processes(recipe)
    if processes and processes.rank:
        assert recipe.grpo
        with closing(Workbench(recipe.model_copy(update={"env": None}))) as bench:
            processes.assist(bench.policy, recipe.grpo)
        return {"eval": {}}
    pipeline = _Pipeline(recipe, folder, processes)
    with closing(pipeline.bench), folder.claimed(recipe, home), folder.trackers.opened(recipe.trackers):
        try:
            pipeline.run()
        except RunError as error:
            if not isinstance(error, CheckError):  # The builds have their own verdicts.
                folder.record_error(str(error))
            write_or_warn(out)
            raise
        write_or_warn(out, name_problems)
    return folder.summary()


def _processes(recipe: Recipe) -> "ProcessGroup | None":
    """The processes that `accelerate launch` has started, if there are several."""
    if _PROCESSES == 1:
        return None
    if not recipe.grpo:
        raise InputError("Only GRPO uses several processes, and the recipe has none. Run it without accelerate launch.")
    from localrl.models.devices import take_own_gpu

    take_own_gpu()
    from localrl.train.grpo.distributed import join

    return join()


def rehearse(recipe: Recipe, out: Path) -> dict[str, Any]:
    """Says so where it has proved less than a user would think."""
    folder = RunFolder(out)
    trained = folder.trained_stages()
    summary = run_recipe(rehearsal(recipe), out)
    if trained:
        console.warn(f"An earlier rehearsal had done {' and '.join(trained)}. To repeat that, delete {out}.")
    steps = [row for row in read_metrics(folder.metrics) if row["stage"] == "grpo"]
    if steps and not any("grad_norm" in row for row in steps):
        console.warn("Every group was flat, as is usual after so little SFT, so no GRPO update was rehearsed.")
    return summary


class _Pipeline:
    def __init__(self, recipe: Recipe, folder: RunFolder, processes: "ProcessGroup | None" = None) -> None:
        """Checks everything that can be checked without the model, and writes nothing."""
        require_trackers(recipe.trackers)
        if recipe.grpo:
            load_estimator(recipe.grpo)
        self._recipe = recipe
        self._folder = folder
        self._processes = processes
        self._data = Corpus(recipe.sft)
        verifier = folder.adapter("verifier") if recipe.verifier else None
        uses_tools = self._data.uses_tools or bool(recipe.distill and any_tools(recipe.distill.data))
        self.bench = Workbench(recipe, uses_tools, verifier=verifier)
        self._rewards = Rewards(recipe.grpo, self.bench.engine.spec.env) if recipe.grpo and self.bench.engine else None
        self._teacher = _teacher(recipe.sft, self.bench.engine.spec) if recipe.sft and self.bench.engine else None
        adapters = {stage: folder.adapter(stage) for stage in POLICY_STAGES if getattr(recipe, stage)}
        self._scorecard = EvalStage(self.bench, folder, adapters) if recipe.eval else None
        if recipe.model.adapter:
            require_plain_lora(Path(recipe.model.adapter))
            if not adapters and "quantization" not in recipe.model.model_fields_set:
                require_known_base(Path(recipe.model.adapter), recipe.model.name, ())
        trained = [*([Path(recipe.model.adapter)] if recipe.model.adapter else []), *adapters.values()]
        if recipe.export and not trained:
            if not recipe.eval:
                raise InputError("The recipe trains nothing and names no model.adapter, so there is nothing to export.")
            console.say("Nothing is trained, so nothing will be exported.")
        self._export = ExportStage(self.bench, folder, trained[-1], self._data) if trained else None

    def run(self) -> None:
        recipe, finished = self._recipe, self._folder.trained_stages()
        if self._export:
            self._export.require_possible()
        left = [stage for stage in POLICY_STAGES if getattr(recipe, stage) and stage not in finished]
        judging = recipe.grpo.judge if recipe.grpo and "grpo" in left else None
        judge = endpoint_judge(judging) if judging and judging.endpoint else None
        left += ["verifier"] if recipe.verifier and "verifier" not in self._folder.summary() else []
        self._require_helpers(left)
        if recipe.sft and recipe.grpo and recipe.grpo.scaffolding:
            check_proposal_limit(recipe.sft.scaffolds, self.bench.chat, recipe.grpo.scaffolding.max_tokens)
        held_out = self._held_out(left)
        examples = self._data.examples(self.bench.chat, recipe.model.max_length, held_out) if "sft" in left else Spool()
        dataset = self._dataset(held_out) if "distill" in left else None
        if left:
            self._require_memory(left)
        if recipe.grpo and (recipe.grpo.server or recipe.grpo.asynchronous) and "grpo" in left:
            self._check_sampler(patience=_PATIENCE_AT_FIRST)
        if recipe.sft and "sft" in left:
            self._sft(recipe.sft, examples)
        if dataset:
            self._distill(dataset)
        if self._rewards and "grpo" in left:
            if judging and not judge:
                judge = base_judge(judging, self.bench.policy, self.bench.chat)
            self._grpo(self._rewards, judge)
        if self._processes:
            self._processes.dismiss()
        if recipe.verifier and "verifier" in left:
            self._train_verifier(recipe.verifier)
        if self._scorecard:
            self._scorecard.record()
            scores = self._folder.summary()["eval"]
            self._folder.trackers.send("eval", 0, {model: score["splits"] for model, score in scores.items()})
        if not self._export:
            return
        if recipe.model.adapter or self._folder.trained_stages() != self._folder.undone_stages():
            self._export.run()
        elif recipe.export:
            console.warn(f"No training did better than {recipe.model.name} itself, so nothing is exported.")

    def _held_out(self, left: list[str]) -> Overlap:
        """The tasks to keep out of the data that is still to be learned."""
        recipe, engine = self._recipe, self.bench.engine
        reads_data = any(getattr(recipe, stage).data for stage in ("sft", "distill") if stage in left)
        return Overlap(openings(engine.spec.env) if engine and reads_data else {}, recipe.gates.overlap)

    def _require_helpers(self, left: list[str]) -> None:
        """A verifier is first used after all training, which is late to learn that it cannot be."""
        recipe, bench = self._recipe, self.bench
        if (consolidator := recipe.harness.consolidator) and consolidator.endpoint and {"sft", "grpo"} & set(left):
            bench.auxiliary.consolidator(consolidator)
        if recipe.verifier and "verifier" in left:
            bench.evaluator(recipe.verifier.taught(recipe.harness), "verifier.teacher")
        if self._scorecard:
            self._scorecard.require_verifiers()

    def _require_memory(self, stages: list[str]) -> None:
        """Plans, and then tries the longest case. Only on a GPU: elsewhere, running out of memory is a kill."""
        from localrl.memory_plan.plan import require_memory
        from localrl.models.devices import pick_device
        from localrl.preflight.backends import require_backend
        from localrl.preflight.longest import try_longest_grpo

        require_backend(self._recipe.model)
        require_memory(self._recipe, stages)
        if "grpo" in stages and pick_device().type == "cuda":
            try_longest_grpo(self.bench.policy)

    def _check_sampler(self, patience: float = math.inf) -> None:
        """For GRPO's sampler, where that is not the one that loading has checked."""
        from localrl.preflight.agreement import require_sampler
        from localrl.preflight.sharing import PROBE

        assert self._recipe.grpo
        if server := self._recipe.grpo.server:
            server = server.model_copy(update={"patience": min(server.patience, patience)})
        require_sampler(self.bench.policy, self.bench.chat.encode(PROBE), server)

    def _sft(self, settings: SftSettings, examples: Spool[Example]) -> None:
        bench, folder, recipe = self.bench, self._folder, self._recipe
        chat, experience = bench.chat, bench.experience
        if settings.demonstrations:
            assert bench.engine and self._teacher
            with folder.timed("demonstrations"):
                episodes, experience = demonstrate(
                    bench.engine, self._teacher, experience, settings, recipe.seed, folder.episodes
                )
                won = [from_episode(episode, bench.engine.spec) for episode in episodes if episode.won]
                demonstrated = tokenize(won, chat, recipe.model.max_length, self._data.predictor)
                if settings.scaffolds:
                    tools, longest = bench.engine.spec.actions.tools, recipe.model.max_length
                    examples.extend(proposal_examples(episodes, settings.scaffolds, tools, chat, longest, recipe.seed))
            check_reply_limit(demonstrated, recipe.agent.max_reply_tokens)
            examples.extend(demonstrated)
        with folder.timed("sft"):
            from localrl.preflight.longest import try_longest_sft
            from localrl.train.sft import largest_batch, train_sft

            policy = bench.policy
            if policy.device.type == "cuda":
                try_longest_sft(policy, largest_batch(policy, examples, settings))
            experience.publish(folder.experience("sft"))
            self._record_backend()
            validate = partial(self._undo_if_worse, "sft", policy.weights(), experience)
            train_sft(
                policy, chat.tokenizer, examples, settings, recipe.seed, folder, "sft", settings.curriculum, validate
            )

    def _undo_if_worse(self, stage: str, start: "Weights", experience: Experience) -> None:
        """For a stage that has no steps to choose among. Both models recall the same experience."""
        from localrl.train.validation import Validator, clearly_better, describe

        bench, folder = self.bench, self._folder
        if not bench.engine or not bench.engine.spec.env.has_verdict:
            return
        validator = Validator(bench.engine.spec.env, self._recipe.eval, self._recipe.seed)
        if not validator.tasks:
            return
        with bench.policy.using(start):
            before = validator.score(bench.actor, experience)
        if not before["success"] and not before["score"]:  # There is nothing to lose.
            return
        after = validator.score(bench.actor, experience)
        if undone := clearly_better(before, after):
            with staged(folder.undone_adapter(stage)) as scratch:
                bench.policy.save(scratch)
                bench.chat.tokenizer.save_pretrained(scratch)
            bench.policy.set_weights(start)
        kept = before if undone else after
        folder.record_validation(stage, validator.evidence, describe(kept), describe(after), undone)

    def _dataset(self, held_out: Overlap) -> "DistillDataset":
        from localrl.train.distill.dataset import ConversationDataset, TaskDataset

        bench, recipe = self.bench, self._recipe
        assert recipe.distill
        bench.auxiliary.require_teacher(bench.chat)
        if recipe.distill.data:
            return ConversationDataset(
                recipe.distill, recipe.agent, recipe.model.max_length, bench.chat, held_out, recipe.seed
            )
        assert bench.engine
        return TaskDataset(recipe.distill, bench.chat, bench.engine, recipe.seed)

    def _distill(self, dataset: "DistillDataset") -> None:
        from localrl.models.batch_limits import release
        from localrl.train.distill.trainer import DistillTrainer

        bench, settings = self.bench, self._recipe.distill
        assert settings
        with self._folder.timed("distill"):
            self._load_newest_adapter()
            self._record_backend()
            validate = partial(self._undo_if_worse, "distill", bench.policy.weights(), self._experience())
            DistillTrainer(
                bench.policy, bench.auxiliary.teacher(bench.chat), dataset, self._experience(), settings
            ).train(self._folder, bench.chat, validate)
        release()

    def _grpo(self, rewards: Rewards, judge: Judge | None) -> None:
        from localrl.train.grpo.trainer import GrpoTrainer

        recipe = self._recipe
        assert recipe.grpo
        with self._folder.timed("grpo"):
            self._load_newest_adapter()
            self._record_backend()
            GrpoTrainer(
                self.bench.actor, recipe.grpo, rewards, self._experience(), recipe.eval, judge, self._processes
            ).train(self._folder, self._check_sampler)

    def _train_verifier(self, settings: VerifierSettings) -> None:
        from localrl.preflight.longest import try_longest_sft
        from localrl.train.sft import largest_batch, train_sft
        from localrl.train.verifier import VerifierDataset

        bench, folder, recipe = self.bench, self._folder, self._recipe
        with folder.timed("verifier"):
            self._load_newest_adapter()
            policy, teacher = bench.policy, bench.evaluator(settings.taught(recipe.harness), "verifier.teacher")
            dataset = VerifierDataset(replace(bench.actor, engine=teacher), settings)
            episodes, held_out = dataset.collect(self._experience(), folder)
            with policy.using(policy.weights()):  # The policy gets its own weights back.
                if not folder.adapter("verifier").is_dir():
                    examples = dataset.examples(episodes)
                    if policy.device.type == "cuda":
                        try_longest_sft(policy, largest_batch(policy, examples, settings))
                    train_sft(policy, bench.chat.tokenizer, examples, settings, recipe.seed, folder, "verifier")
                policy.load(folder.adapter("verifier"))
                after = dataset.measure(held_out)
            result = {"before": dataset.measure(held_out), "after": after}
        with folder.editing_summary() as summary:
            summary["verifier"] = result

    def _record_backend(self) -> None:
        policy = self.bench.policy
        with self._folder.editing_summary() as summary:
            summary["backend"] = {"name": policy.backend, "sampler": policy.sampler, "trees": policy.shares_prefixes}
            summary["base"] = policy.base

    def _load_newest_adapter(self) -> None:
        for stage in self._folder.trained_stages()[-1:]:
            self.bench.policy.load(self._folder.adapter(stage))

    def _experience(self) -> Experience:
        return self.bench.experience_in(self._folder)


def _teacher(settings: SftSettings, spec: EpisodeSpec) -> Agent:
    if settings.teacher is None:
        return ExpertAgent(spec, mistakes=True)
    from localrl.rollout.agents.endpoint import EndpointAgent

    return EndpointAgent(settings.teacher, key_setting="sft.teacher.api_key_env")
