"""Distils a teacher's duels into an adapter that is on only while verifying. It starts as a copy of the policy's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from localrl import console
from localrl.chat.tool_calls import assistant_message
from localrl.data.conversations import Conversation
from localrl.data.examples import Example, tokenize
from localrl.errors import InputError, RunError
from localrl.evaluation.agreement import Judged, agreement
from localrl.harness.experience import Experience
from localrl.recipe.sft import VerifierSettings
from localrl.records import Episode, Message, Task, Turn, derive_seed
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.demonstrations import played_once
from localrl.rollout.requests import shrinking
from localrl.rollout.scheduler import run_requests
from localrl.rollout.search.verification import Verification
from localrl.rollout.task_order import training_tasks
from localrl.runs.folder import RunFolder
from localrl.train.actor import Actor

_BATCH = 32


class VerifierDataset:
    """Collects a teacher's verdicts on pairs of the policy's actions, as SFT examples and as a held-out test."""

    def __init__(self, actor: Actor, settings: VerifierSettings) -> None:
        """The actor's engine has the teacher as its verifier."""
        spec = actor.engine.spec
        assert spec.harness.verify
        self._actor, self._settings, self._max_length = actor, settings, actor.policy.settings.max_length
        verify = spec.harness.verify.model_copy(update={"reasoning": settings.reasoning})
        self._spec = spec.under(spec.harness.model_copy(update={"verify": verify}))

    def collect(self, experience: Experience, folder: RunFolder) -> tuple[list[Episode], list[Episode]]:
        """Episodes to learn from, and held-out ones. The policy proposes, and the teacher's choice is played."""
        env, settings = self._spec.env, self._settings
        train = training_tasks(env, 0, settings.tasks, derive_seed(self._actor.seed, "verifier"))
        test = env.usable(env.tasks("seen") or env.tasks("unseen"), settings.test_tasks)
        return self._play("train", train, experience, folder), self._play("test", test, experience, folder)

    def examples(self, episodes: list[Episode]) -> list[Example]:
        conversations = [Conversation(f"the duels of {e.task.id}", list(self._exchanges(e)), ()) for e in episodes]
        if not any(conversation.exchanges for conversation in conversations):
            raise RunError(
                "The teacher judged no duel, as the policy's candidates never differed. Raise verifier.temperature."
            )
        examples = tokenize(conversations, self._actor.chat.without_thinking(), self._max_length)
        lengths = [len(duel.reply) for example in examples for duel in example]
        if self._settings.reasoning and sum(n > self._settings.max_tokens for n in lengths) > len(lengths) / 10:
            raise InputError(f"The teacher's verdicts take up to {max(lengths)} tokens. Raise verifier.max_tokens.")
        return examples

    def measure(self, episodes: list[Episode]) -> dict[str, Any]:
        """The agreement of the model, with the weights that it has now."""
        turns = [(before, turn.shown, turn.choice) for e in episodes for before, turn in _judged(e) if turn.choice]
        routines = [
            Verification(before, shown, self._spec, derive_seed(before.task.id, len(before.turns))).choose(c.candidates)
            for before, shown, c in turns
        ]
        agent = self._actor.agent(0.0)
        choices = zip(turns, run_requests(agent, routines, self._spec.agent.parallel), strict=True)
        judged = [Judged(len(before.turns) + 1, wanted, given) for (before, _, wanted), given in choices]
        return agreement(judged, self._settings.reasoning)

    def _play(self, name: str, tasks: list[Task], experience: Experience, folder: RunFolder) -> list[Episode]:
        agent = self._actor.agent(self._settings.temperature)
        jobs = [(task, derive_seed(self._actor.seed, "verifier", name, index)) for index, task in enumerate(tasks)]
        episodes: list[Episode] = []
        with console.progress(f"The teacher's duels, {name}", len(jobs)) as advance:
            for number, start in enumerate(range(0, len(jobs), _BATCH), 1):
                path = folder.episodes / f"verifier-{name}-{number:06d}.jsonl"
                batch = played_once(path, partial(self._batch, jobs[start : start + _BATCH], agent, experience))
                episodes += batch
                advance(len(batch), "")
        return episodes

    def _batch(self, jobs: list[tuple[Task, int]], agent: ModelAgent, experience: Experience) -> list[Episode]:
        """One that the teacher has failed is not saved, so the run can resume once that is mended."""
        batch = self._actor.engine.play(jobs, agent, experience)
        choices = [turn.choice for episode in batch for turn in episode.turns if turn.choice]
        if 2 * sum(choice.unreadable for choice in choices) > sum(choice.calls for choice in choices):
            problem = next((choice.problem for choice in choices if choice.problem), "")
            raise RunError(f"Most of the teacher's verdicts could not be read. The first: {problem!r}")
        return batch

    def _exchanges(self, episode: Episode) -> Iterator[tuple[list[Message], Message]]:
        """Each question is cut as it would be in play. A tie has no answer in one token."""
        settings, chat = self._settings, self._actor.chat.without_thinking()
        longest = self._max_length - (settings.max_tokens if settings.reasoning else 2)
        for before, turn in _judged(episode):
            assert turn.choice
            verification = Verification(before, turn.shown, self._spec, 0)
            for duel in turn.choice.duels:
                if duel.scores is None or (not settings.reasoning and duel.scores[0] == duel.scores[1]):
                    continue
                within = partial(verification.question, "duel", turn.choice.candidates, (duel.first, duel.second))
                for request in map(within, shrinking(settings.max_chars)):
                    if len(chat.prompt(request.messages)) <= longest:
                        break
                assert request.question
                verdict = duel.verdict if settings.reasoning else request.question.answer(duel.scores)
                yield request.messages, assistant_message(verdict)


def _judged(episode: Episode) -> Iterator[tuple[Episode, Turn]]:
    """Each turn on which the teacher gave a verdict, after the episode as it stood then."""
    for number, turn in enumerate(episode.turns):
        if turn.choice and any(duel.scores for duel in turn.choice.duels):
            yield replace(episode, turns=episode.turns[:number], ending=None), turn
