"""Plays a list of tasks, and learns experience from them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

from localrl.harness.consolidation import consolidate
from localrl.harness.experience import Experience
from localrl.recipe.harness import HarnessSettings
from localrl.records import Episode, Task
from localrl.rollout.asks import Agent, Role
from localrl.rollout.consolidator import Consolidator
from localrl.rollout.routing import Cast
from localrl.rollout.rules import Rules
from localrl.rollout.seat import Job, Seat
from localrl.rollout.table import Table

Helpers = Mapping[Role, Callable[[], Agent]]
"""Makes the agent for each role that is not the policy's. One is good until the policy's weights change."""


class Driver:
    def __init__(self, rules: Rules, helpers: Helpers | None = None) -> None:
        self.rules = rules
        self.helpers = dict(helpers or {})
        settings = rules.harness.consolidator
        self.consolidator = Consolidator(rules, settings) if settings else None
        self._failing: set[str] = set()

    def under(self, harness: HarnessSettings, helpers: Helpers | None = None) -> "Driver":
        return Driver(self.rules.under(harness), helpers)

    def one_at_a_time(self) -> "Driver":
        """For a runtime that caches one conversation."""
        rules = self.rules
        return Driver(Rules(rules.env, rules.agent.model_copy(update={"parallel": 1}), rules.harness), self.helpers)

    def cast(self, policy: Agent) -> Agent:
        """The policy, joined by the verifier where that is another."""
        return Cast(policy, {"verifier": self.helpers["verifier"]()}) if "verifier" in self.helpers else policy

    def table(self, agent: Agent) -> Table:
        return Table(self.rules, self.cast(agent), self._failing)

    def play(
        self,
        jobs: Iterable[Job | tuple[Task, int]],
        agent: Agent,
        experience: Experience,
        on_end: Callable[[Episode], None] = lambda episode: None,
    ) -> list[Episode]:
        """Plays each task with its seed, and returns the episodes in that order."""
        seats = [Seat(self.rules, Job(*job), experience) for job in jobs]
        for seat in self._ending(seats, agent):
            seat.close()
            on_end(seat.episode)
        return [seat.episode for seat in seats]

    @contextmanager
    def played_for_rewards(self, jobs: Iterable[Job], agent: Agent, experience: Experience) -> Iterator[list[Episode]]:
        """The same, but each episode's `world` lives until the block ends."""
        seats = [Seat(self.rules, job, experience) for job in jobs]
        with ExitStack() as stack:
            for seat in self._ending(seats, agent):
                stack.callback(seat.close)
            yield [seat.episode for seat in seats]

    def _ending(self, seats: list[Seat], agent: Agent) -> Iterator[Seat]:
        with closing(self.table(agent)) as table:
            table.waiting.extend(seats)
            while table:
                yield from table.advance()

    def learn(self, experience: Experience, episodes: Sequence[Episode]) -> Experience:
        """The experience for the next training batch."""
        harness = self.rules.harness
        if harness.keeps_experience or harness.skills:
            experience = consolidate(experience, episodes, self.rules.env.perceive, harness)
        if self.consolidator:
            experience = self.consolidator.edit(self.helpers["consolidator"](), experience, episodes)
        return experience
