"""Plays a list of tasks, and learns experience from them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

from localrl.harness.consolidation import consolidate
from localrl.harness.experience import Experience
from localrl.recipe.harness import HarnessSettings
from localrl.records import Episode, Task
from localrl.rollout.consolidator import Consolidator
from localrl.rollout.requests import Agent, Role
from localrl.rollout.routing import RoleRouter
from localrl.rollout.runner import EpisodeJob, EpisodeRunner
from localrl.rollout.scheduler import RolloutScheduler
from localrl.rollout.spec import EpisodeSpec

AuxiliaryAgents = Mapping[Role, Callable[[], Agent]]
"""Makes the agent for each role that is not the policy's. One is good until the policy's weights change."""


class RolloutEngine:
    def __init__(self, spec: EpisodeSpec, helpers: AuxiliaryAgents | None = None) -> None:
        self.spec = spec
        self.helpers = dict(helpers or {})
        settings = spec.harness.consolidator
        self.consolidator = Consolidator(spec, settings) if settings else None
        self._failing: set[str] = set()

    def under(self, harness: HarnessSettings, helpers: AuxiliaryAgents | None = None) -> "RolloutEngine":
        return RolloutEngine(self.spec.under(harness), helpers)

    def one_at_a_time(self) -> "RolloutEngine":
        """For a runtime that caches one conversation."""
        spec = self.spec
        return RolloutEngine(
            EpisodeSpec(spec.env, spec.agent.model_copy(update={"parallel": 1}), spec.harness), self.helpers
        )

    def cast(self, policy: Agent) -> Agent:
        """The policy, joined by the verifier where that is another."""
        return RoleRouter(policy, {"verifier": self.helpers["verifier"]()}) if "verifier" in self.helpers else policy

    def table(self, agent: Agent) -> RolloutScheduler:
        return RolloutScheduler(self.spec, self.cast(agent), self._failing)

    def play(
        self,
        jobs: Iterable[EpisodeJob | tuple[Task, int]],
        agent: Agent,
        experience: Experience,
        on_end: Callable[[Episode], None] = lambda episode: None,
    ) -> list[Episode]:
        """Plays each task with its seed, and returns the episodes in that order."""
        runners = [EpisodeRunner(self.spec, EpisodeJob(*job), experience) for job in jobs]
        for runner in self._ending(runners, agent):
            runner.close()
            on_end(runner.episode)
        return [runner.episode for runner in runners]

    @contextmanager
    def played_for_rewards(
        self, jobs: Iterable[EpisodeJob], agent: Agent, experience: Experience
    ) -> Iterator[list[Episode]]:
        """The same, but each episode's `world` lives until the block ends."""
        runners = [EpisodeRunner(self.spec, job, experience) for job in jobs]
        with ExitStack() as stack:
            for runner in self._ending(runners, agent):
                stack.callback(runner.close)
            yield [runner.episode for runner in runners]

    def _ending(self, runners: list[EpisodeRunner], agent: Agent) -> Iterator[EpisodeRunner]:
        with closing(self.table(agent)) as table:
            table.waiting.extend(runners)
            while table:
                yield from table.advance()

    def learn(self, experience: Experience, episodes: Sequence[Episode]) -> Experience:
        """The experience for the next training batch."""
        harness = self.spec.harness
        if harness.keeps_experience or harness.skills:
            experience = consolidate(experience, episodes, self.spec.env.perceive, harness)
        if self.consolidator:
            experience = self.consolidator.edit(self.helpers["consolidator"](), experience, episodes)
        return experience
