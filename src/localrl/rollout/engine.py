"""Plays a list of tasks, and learns experience from them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

from localrl.harness.consolidation import consolidate
from localrl.harness.experience import Experience
from localrl.recipe.harness import HarnessSettings
from localrl.records import Episode, Task
from localrl.rollout.consolidator import Consolidator
from localrl.rollout.requests import Agent, Role
from localrl.rollout.runner import EpisodeJob, EpisodeRunner
from localrl.rollout.scheduler import RoleRouter, RolloutScheduler
from localrl.rollout.spec import EpisodeSpec

AuxiliaryAgents = Mapping[Role, Callable[[], Agent]]
"""Makes the agent for each role that is not the policy's. An agent is valid until the policy's weights change."""


class RolloutEngine:
    """The entry point for rollouts: plays tasks with an agent, and updates experience from the episodes."""

    def __init__(self, spec: EpisodeSpec, auxiliary: AuxiliaryAgents | None = None) -> None:
        self.spec = spec
        self.auxiliary = dict(auxiliary or {})
        settings = spec.harness.consolidator
        self.consolidator = Consolidator(spec, settings) if settings else None
        self._failing: set[str] = set()

    def under(self, harness: HarnessSettings, auxiliary: AuxiliaryAgents | None = None) -> "RolloutEngine":
        return RolloutEngine(self.spec.under(harness), auxiliary)

    def one_at_a_time(self) -> "RolloutEngine":
        """For a runtime that caches one conversation."""
        agent = self.spec.agent.model_copy(update={"parallel": 1})
        return RolloutEngine(EpisodeSpec(self.spec.env, agent, self.spec.harness), self.auxiliary)

    def with_verifier(self, policy: Agent) -> Agent:
        """The policy, with verifier requests routed to the verifier if that is a separate agent."""
        verifier = self.auxiliary.get("verifier")
        return RoleRouter(policy, {"verifier": verifier()}) if verifier else policy

    def scheduler(self, agent: Agent) -> RolloutScheduler:
        return RolloutScheduler(self.spec, self.with_verifier(agent), self._failing)

    def play(
        self,
        jobs: Iterable[EpisodeJob | tuple[Task, int]],
        agent: Agent,
        experience: Experience,
        on_end: Callable[[Episode], None] = lambda episode: None,
    ) -> list[Episode]:
        """Plays each task with its seed, and returns the episodes in that order."""
        runners = [EpisodeRunner(self.spec, EpisodeJob(*job), experience) for job in jobs]
        for runner in self._as_they_end(runners, agent):
            runner.close()
            on_end(runner.episode)
        return [runner.episode for runner in runners]

    @contextmanager
    def played_for_rewards(
        self, jobs: Iterable[EpisodeJob], agent: Agent, experience: Experience
    ) -> Iterator[list[Episode]]:
        """Like `play`, but each episode's `world` lives until the block ends."""
        runners = [EpisodeRunner(self.spec, job, experience) for job in jobs]
        with ExitStack() as stack:
            for runner in self._as_they_end(runners, agent):
                stack.callback(runner.close)
            yield [runner.episode for runner in runners]

    def _as_they_end(self, runners: list[EpisodeRunner], agent: Agent) -> Iterator[EpisodeRunner]:
        with closing(self.scheduler(agent)) as scheduler:
            scheduler.waiting.extend(runners)
            while scheduler:
                yield from scheduler.advance()

    def learn(self, experience: Experience, episodes: Sequence[Episode]) -> Experience:
        """The experience for the next training batch."""
        harness = self.spec.harness
        if harness.keeps_experience or harness.skills:
            experience = consolidate(experience, episodes, self.spec.env.perceive, harness)
        if self.consolidator:
            experience = self.consolidator.edit(self.auxiliary["consolidator"](), experience, episodes)
        return experience
