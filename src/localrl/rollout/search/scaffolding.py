"""A task's scaffolds: the policy proposes some, and plays a group under each. After Ornith-1.0."""

from collections.abc import Sequence
from dataclasses import dataclass

from localrl.envs.protocol import EnvSession
from localrl.harness.context import proposal_question
from localrl.harness.experience import Experience
from localrl.recipe.grpo import ScaffoldingSettings
from localrl.recipe.scaffold import Scaffold
from localrl.records import Episode, Turn, derive_seed
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest, Requesting
from localrl.rollout.runner import EpisodeJob, EpisodeRunner, scaffolded
from localrl.rollout.spec import EpisodeSpec


@dataclass
class Proposal:
    """A scaffold that the policy proposed, and the episode in which it did."""

    episode: Episode
    """Its one turn is the proposal, so that it is trained like any other reply."""
    scaffold: Scaffold | None
    """None where it is invalid. Its group then plays under the last scaffold."""


class ProposalRunner(EpisodeRunner):
    """Samples scaffolds for one task, and then has a group of rollouts played under each and under the last one.

    It opens a session only to read the task. The rollouts are its `followers`.
    """

    def __init__(
        self, spec: EpisodeSpec, jobs: Sequence[EpisodeJob], experience: Experience, settings: ScaffoldingSettings
    ) -> None:
        super().__init__(spec, jobs[0], experience)
        self.followers = [EpisodeRunner(spec, job, experience) for job in jobs]
        self.last = experience.scaffold_for(jobs[0].task.kind)
        self.proposals: list[Proposal] = []
        size = len(jobs) // (settings.proposals + 1)
        self.groups = [self.followers[start : start + size] for start in range(0, len(jobs), size)]
        self._play = self._propose(settings, jobs[0].seed)

    def _propose(self, settings: ScaffoldingSettings, seed: int) -> Requesting[None]:
        question, tools = proposal_question(self.episode, self.last), self._spec.actions.tools
        seeds = (derive_seed(seed, "proposal", number) for number in range(settings.proposals))
        completions = yield [
            CompletionRequest(question, tools, own, self.episode, max_tokens=settings.max_tokens) for own in seeds
        ]
        for completion, group in zip(completions, self.groups[1:], strict=True):
            self.proposals.append(proposal := self._read(completion, question[-1]["content"]))
            for runner in group:
                runner.guide(scaffolded(proposal.scaffold or self.last))
        self.episode.ending = "lost"

    def _read(self, completion: Completion | CompletionError, question: str) -> Proposal:
        own = self.episode
        episode = Episode(own.task, 1, own.system, question, history=own.history, ending="lost")
        if isinstance(completion, CompletionError):
            episode.ending, episode.error = "failed", completion.error or "There is no room for it in model.max_length."
            return Proposal(episode, None)
        turn = Turn(completion.message, None, "", cut_off=completion.cut_off, tokens=completion.tokens)
        episode.turns.append(turn)
        try:
            if completion.cut_off:
                raise ValueError("it is longer than grpo.scaffolding.max_tokens")
            return Proposal(episode, Scaffold.parse(completion.message["content"]))
        except ValueError as problem:
            turn.valid, episode.reason = False, str(problem)
            return Proposal(episode, None)

    def _grade(self, session: EnvSession) -> None:
        self.close()
