"""GRPO's batches of episodes: played when they are needed, or ahead of the updates, in a thread.

A step's tasks and seeds depend on its number alone. So the queue is never saved, and a resumed run plays it again.
"""

import threading
from contextlib import closing

from localrl.harness.experience import Experience
from localrl.recipe.grpo import GrpoSettings
from localrl.rollout.runner import EpisodeRunner
from localrl.rollout.scheduler import RolloutScheduler
from localrl.rollout.search.scaffolding import ProposalRunner
from localrl.rollout.task_order import grpo_jobs
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.remote import RemoteSampler
from localrl.train.actor import Actor


class Rollouts:
    """Supplies each GRPO step with its finished episodes."""

    def __init__(self, actor: Actor, settings: GrpoSettings) -> None:
        self._actor, self._settings = actor, settings
        self._batches: dict[int, list[EpisodeRunner]] = {}
        self._taken: list[EpisodeRunner] = []
        self._ahead: _Background | None = None

    def take(self, step: int, experience: Experience) -> list[EpisodeRunner]:
        """Called when the policy has had the updates of the steps before. Worlds live until the next call.

        With scaffolding there is a runner for each task, whose followers are its rollouts.
        """
        self._close_worlds()
        settings = self._settings
        if settings.asynchronous is None:  # The sampler's memory is free again before the update.
            self._taken = self._runners(step, experience)
            with closing(self._sampler(step - 1)) as sampler, closing(self._scheduler(sampler)) as scheduler:
                scheduler.waiting.extend(self._taken)
                while scheduler:
                    scheduler.advance()
        else:
            if self._ahead is None:
                sampler = self._sampler(step - 1)
                self._ahead = _Background(sampler, self._scheduler(sampler))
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
        ahead = (runner for batch in self._batches.values() for runner in _with_followers(batch))
        self._taken += [runner for runner in ahead if runner.episode.ending and not runner.followers]
        self._ahead, self._batches = None, {}
        self._close_worlds()

    def _runners(self, step: int, experience: Experience) -> list[EpisodeRunner]:
        spec, scaffolding, size = self._actor.engine.spec, self._settings.scaffolding, self._settings.rollouts_per_task
        jobs = grpo_jobs(spec.env, self._settings, self._actor.seed, step)
        if scaffolding is None:
            return [EpisodeRunner(spec, job, experience) for job in jobs]
        return [ProposalRunner(spec, jobs[at : at + size], experience, scaffolding) for at in range(0, len(jobs), size)]

    def _sampler(self, version: int) -> PolicySampler | RemoteSampler:
        if self._settings.server:
            return RemoteSampler(self._actor.policy, self._settings.server, version)
        return PolicySampler(self._actor.policy, version, beside_training=self._settings.asynchronous is not None)

    def _scheduler(self, sampler: PolicySampler | RemoteSampler) -> RolloutScheduler:
        return self._actor.engine.scheduler(self._actor.agent(self._settings.temperature, sampler))

    def _close_worlds(self) -> None:
        taken, self._taken = self._taken, []
        for runner in _with_followers(taken):
            runner.close()


def _with_followers(runners: list[EpisodeRunner]) -> list[EpisodeRunner]:
    return [one for runner in runners for one in (runner, *runner.followers)]


class _Background:
    """Runs a scheduler in a thread. Its errors are raised in the thread that waits."""

    def __init__(self, sampler: PolicySampler | RemoteSampler, scheduler: RolloutScheduler) -> None:
        self.sampler = sampler
        self._scheduler = scheduler
        self._changed = threading.Condition()
        self._ended: set[EpisodeRunner] = set()
        self._error: BaseException | None = None
        self._stopping = False
        self._thread = threading.Thread(target=self._play, daemon=True)
        self._thread.start()

    def add(self, runners: list[EpisodeRunner]) -> None:
        with self._changed:
            self._scheduler.waiting.extend(runners)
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
        self._scheduler.close()
        self.sampler.close()

    def _play(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._stopping or self._scheduler)
                if self._stopping:
                    return
                if ended := self._scheduler.advance():
                    with self._changed:
                        self._ended.update(ended)
                        self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
