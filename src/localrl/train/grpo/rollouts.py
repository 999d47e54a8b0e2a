"""GRPO's batches of episodes: played when they are needed, or ahead of the updates, in a thread.

A step's tasks and seeds depend on its number alone. So the queue is never saved, and a resumed run plays it again.
"""

import threading
from contextlib import closing

from localrl.chat.format import ChatFormat
from localrl.harness.experience import Experience
from localrl.models.policy import Policy
from localrl.recipe.schema import Recipe
from localrl.rollout.agents.model import ModelAgent
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.runner import EpisodeRunner
from localrl.rollout.scheduler import RolloutScheduler
from localrl.rollout.search.scaffolding import ProposalRunner
from localrl.rollout.task_order import grpo_jobs
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.remote import RemoteSampler


class Rollouts:
    def __init__(self, policy: Policy, chat: ChatFormat, engine: RolloutEngine, recipe: Recipe) -> None:
        assert recipe.grpo
        self._policy, self._chat, self._engine, self._recipe, self._settings = policy, chat, engine, recipe, recipe.grpo
        self._batches: dict[int, list[EpisodeRunner]] = {}
        self._taken: list[EpisodeRunner] = []
        self._ahead: _Background | None = None

    def take(self, step: int, experience: Experience) -> list[EpisodeRunner]:
        """Called when the policy has had the updates of the steps before. Worlds live until the next call.

        With scaffolding there is a seat for each task, whose followers are its rollouts.
        """
        self._close_worlds()
        settings = self._settings
        if settings.asynchronous is None:  # The sampler's memory is free again before the update.
            self._taken = self._runners(step, experience)
            with closing(self._sampler(step - 1)) as sampler, closing(self._table(sampler)) as table:
                table.waiting.extend(self._taken)
                while table:
                    table.advance()
        else:
            if self._ahead is None:
                sampler = self._sampler(step - 1)
                self._ahead = _Background(sampler, self._table(sampler))
            else:
                self._ahead.sampler.follow(step - 1)
            for number in range(step, max(min(step + settings.asynchronous.ahead, settings.steps), step) + 1):
                if number not in self._batches:
                    self._batches[number] = self._runners(number, experience)
                    self._ahead.add(self._batches[number])
            self._ahead.wait_for(_with_followers(self._batches[step]))
            self._taken = self._batches.pop(step)
        return list(self._taken)

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()
        for batch in self._batches.values():
            self._taken += [
                runner for runner in _with_followers(batch) if runner.episode.ending and not runner.followers
            ]
        self._ahead, self._batches = None, {}
        self._close_worlds()

    def _runners(self, step: int, experience: Experience) -> list[EpisodeRunner]:
        spec, scaffolding, size = self._engine.spec, self._settings.scaffolding, self._settings.rollouts_a_task
        jobs = grpo_jobs(spec.env, self._recipe, step)
        if scaffolding is None:
            return [EpisodeRunner(spec, job, experience) for job in jobs]
        return [ProposalRunner(spec, jobs[at : at + size], experience, scaffolding) for at in range(0, len(jobs), size)]

    def _sampler(self, version: int) -> PolicySampler | RemoteSampler:
        if self._settings.server:
            return RemoteSampler(self._policy, self._settings.server, version)
        return PolicySampler(self._policy, version, beside_training=self._settings.asynchronous is not None)

    def _table(self, sampler: PolicySampler | RemoteSampler) -> RolloutScheduler:
        return self._engine.scheduler(
            ModelAgent(
                sampler, self._chat, self._recipe.agent, self._recipe.model.max_length, self._settings.temperature
            )
        )

    def _close_worlds(self) -> None:
        taken, self._taken = self._taken, []
        for runner in _with_followers(taken):
            runner.close()


def _with_followers(runners: list[EpisodeRunner]) -> list[EpisodeRunner]:
    return [one for runner in runners for one in (runner, *runner.followers)]


class _Background:
    """Keeps a table playing. What goes wrong there is raised in the thread that waits."""

    def __init__(self, sampler: PolicySampler | RemoteSampler, table: RolloutScheduler) -> None:
        self.sampler = sampler
        self._table = table
        self._changed = threading.Condition()
        self._ended: set[EpisodeRunner] = set()
        self._error: BaseException | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._play, daemon=True)
        self._thread.start()

    def add(self, runners: list[EpisodeRunner]) -> None:
        with self._changed:
            self._table.waiting.extend(runners)
            self._changed.notify_all()

    def wait_for(self, runners: list[EpisodeRunner]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error or self._ended.issuperset(runners))
            if not self._ended.issuperset(runners) and self._error:
                raise self._error
            self._ended -= set(runners)

    def close(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._thread.join()
        self._table.close()
        self.sampler.close()

    def _play(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._stopping or self._table)
                if self._stopping:
                    return
                if ended := self._table.advance():
                    with self._changed:
                        self._ended.update(ended)
                        self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
