"""Connects the episode loop to an environment session."""

from collections.abc import Sequence
from typing import NamedTuple

from localrl.envs.agent.session import AgentSession
from localrl.envs.protocol import EnvFailure, EnvSession
from localrl.harness.experience import Experience
from localrl.recipe.scaffold import Scaffold
from localrl.records import Action, Episode, Task
from localrl.rollout.loop import Play, play
from localrl.rollout.relay import relay
from localrl.rollout.requests import CompletionRequest, Completions
from localrl.rollout.search.verification import verified
from localrl.rollout.spec import EpisodeSpec


class EpisodeJob(NamedTuple):
    """A task to play, with its seed."""

    task: Task
    seed: int
    guidance: dict[str, str] | None = None
    """It joins the scaffold that is kept for the task's kind, or replaces it. An empty text is left out."""


def scaffolded(scaffold: Scaffold | None) -> dict[str, str]:
    return {"scaffold": scaffold.text if scaffold else ""}


class EpisodeRunner:
    """Drives one episode: opens its session, executes its actions, and pauses whenever it needs completions."""

    followers: Sequence["EpisodeRunner"] = ()
    """Runners that are scheduled once this one has ended."""

    def __init__(self, spec: EpisodeSpec, job: EpisodeJob, experience: Experience) -> None:
        self.episode = Episode(job.task, spec.env.max_steps, spec.system)
        self.requests: list[CompletionRequest] = []
        self.guide(scaffolded(experience.scaffold_for(job.task.kind) if spec.harness.scaffolds else None))
        self.guide(job.guidance or {})
        self._spec, self._seed = spec, job.seed
        self._play: Play = play(self.episode, spec, experience, job.seed, verified)
        self._session: EnvSession | None = None

    def guide(self, guidance: dict[str, str]) -> None:
        self.episode.guidance = {title: text for title, text in (self.episode.guidance | guidance).items() if text}

    def resume(self, completions: Completions | None) -> None:
        """Runs until it has new `requests`, or to the end, where it has none. Pass None the first time."""
        self.requests = []
        try:
            session = self._session or self._start()
            try:
                request = self._play.send(completions)
                while isinstance(request, Action):
                    request = self._play.send(session.step(request))
                self.requests = request
            except StopIteration:
                self._grade(session)
        except EnvFailure as failure:
            self.episode.ending, self.episode.error = "failed", str(failure)
        if not self.requests and self.episode.world is None:
            self.close()

    def close(self) -> None:
        session, self._session, self.episode.world = self._session, None, None
        if session:
            session.close()

    def _start(self) -> EnvSession:
        episode = self.episode
        session = self._session = self._spec.env.start(episode.task)
        episode.opening, episode.history, episode.world = session.opening, list(session.history), session.world
        if episode.history and episode.history[0]["role"] == "system":
            episode.system = self._spec.system_prompt(episode.history.pop(0)["content"])
        if isinstance(session, AgentSession):
            self._play = relay(episode, self._spec, session, self._seed)
        return session

    def _grade(self, session: EnvSession) -> None:
        episode = self.episode
        if episode.is_counted and (verdict := session.finish(episode)):
            episode.grade, episode.reason = verdict.score, verdict.reason
            if verdict.flagged or verdict.won:
                episode.ending = "flagged" if verdict.flagged else "won"
            elif episode.won:
                episode.ending = "lost"
