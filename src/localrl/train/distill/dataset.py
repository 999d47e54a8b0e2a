"""The prompts of distillation: those of stored conversations, or an environment's tasks."""

from collections.abc import Sequence
from random import Random
from typing import Protocol

from localrl import console
from localrl.chat.format import ChatFormat, RenderError
from localrl.data.conversations import from_transcript
from localrl.data.curriculum import demand_of, in_stages, stages
from localrl.data.demand import Predictor
from localrl.data.gates.overlap import Overlap
from localrl.data.held_out import ScreenedStatistics
from localrl.data.spool import Spool
from localrl.errors import InputError
from localrl.harness.experience import Experience
from localrl.models.policy import Policy
from localrl.recipe.model import AgentSettings
from localrl.recipe.sft import DistillSettings
from localrl.records import Task, Tokens, derive_seed
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.task_order import training_tasks
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.protocol import Decoding, Prompt, complete
from localrl.train.actor import Actor

Samples = list[list[Tokens]]


class DistillDataset(Protocol):
    """A source of prompts for the student to reply to."""

    def sample(self, student: Policy, experience: Experience, step: int | None) -> Samples:
        """The student's replies in a step, or with None to what is held out."""


class ConversationDataset:
    """The prompts of `distill.data`. Whole conversations are held out, as their prompts contain each other."""

    def __init__(
        self,
        settings: DistillSettings,
        agent: AgentSettings,
        max_length: int,
        chat: ChatFormat,
        held_out: Overlap,
        seed: int,
    ) -> None:
        self._settings, self._parallel, self._seed = settings, agent.parallel, seed
        self._decoding = Decoding(settings.temperature, agent.max_reply_tokens, chat.stop_ids)
        self._prompts: Spool[list[int]] = Spool()
        groups, demands = self._read(chat, max_length - agent.max_reply_tokens, ScreenedStatistics(held_out))
        if len(groups) < 2:
            raise InputError(
                "distill.data needs two conversations whose prompts fit in model.max_length with a reply, "
                "so that one can be held out."
            )
        rng = Random(derive_seed(seed, "held out"))
        rng.shuffle(groups)
        held = min(settings.test_tasks, max(len(groups) // 5, 1))
        self._held_out = [rng.choice(group) for group in groups[:held]]
        kept = [index for group in groups[held:] for index in group]
        staged = [list(range(len(kept)))]
        if settings.curriculum:
            staged = stages([demands[index] for index in kept], settings.curriculum.reserve, seed)
        self._order = [kept[n] for n in in_stages(staged, settings.steps * settings.tasks_per_step, seed)]

    def sample(self, student: Policy, experience: Experience, step: int | None) -> Samples:
        size, most = self._settings.tasks_per_step, self._parallel
        chosen = self._order[(step - 1) * size : step * size] if step else self._held_out
        seed = derive_seed(self._seed, "distill", step)
        prompts = [Prompt(self._prompts[index], derive_seed(seed, number)) for number, index in enumerate(chosen)]
        sampler = PolicySampler(student)
        batches = (prompts[start : start + most] for start in range(0, len(prompts), most))
        samples = [sample for batch in batches for sample in complete(sampler, batch, self._decoding)]
        return [[Tokens(0, prompt.ids, sample.ids)] for prompt, sample in zip(prompts, samples, strict=True)]

    def _read(self, chat: ChatFormat, longest: int, statistics: ScreenedStatistics) -> tuple[list[range], list[float]]:
        curriculum = self._settings.curriculum
        predictor = Predictor.load(curriculum.router if curriculum else None)
        groups, demands, too_long = list[range](), list[float](), 0
        for transcript in (one for source in self._settings.data for one in statistics.read(source)):
            conversation = from_transcript(transcript)
            try:
                prompts = [chat.prompt(messages, conversation.tools) for messages, _ in conversation.exchanges]
            except RenderError as error:
                statistics.reject(transcript, str(error).rstrip("."))
                continue
            usable = [prompt for prompt in prompts if len(prompt) <= longest]
            too_long += len(prompts) - len(usable)
            groups += [range(len(demands), len(demands) + len(usable))] if usable else []
            demands += [demand_of(conversation, predictor)] * len(usable)
            self._prompts.extend(usable)
        if statistics.rejected:
            raise InputError(f"distill.data: {statistics.rejections()}\n`localrl data convert` writes the good ones.")
        statistics.announce_leaks("distill.data")
        if too_long:
            console.warn(f"{too_long} prompts of distill.data leave no room for a reply, and are left out.")
        return groups, demands


class TaskDataset:
    """The environment's training tasks, each played as a whole episode."""

    def __init__(self, settings: DistillSettings, chat: ChatFormat, engine: RolloutEngine, seed: int) -> None:
        self._settings, self._chat, self._engine, self._seed = settings, chat, engine, seed

    def sample(self, student: Policy, experience: Experience, step: int | None) -> Samples:
        seed = derive_seed(self._seed, "distill")
        jobs = [(task, derive_seed(seed, step, number)) for number, task in enumerate(self._tasks(step, seed))]
        agent = Actor(student, self._chat, self._engine, self._seed).agent(self._settings.temperature)
        return [list(episode.tokens()) for episode in self._engine.play(jobs, agent, experience)]

    def _tasks(self, step: int | None, seed: int) -> Sequence[Task]:
        env, size = self._engine.spec.env, self._settings.tasks_per_step
        if step is None:
            return env.usable(env.tasks("seen") or env.tasks("unseen"), self._settings.test_tasks)
        return training_tasks(env, (step - 1) * size, size, seed)
