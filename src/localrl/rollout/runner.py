"""An episode and its game."""

from collections.abc import Sequence
from typing import NamedTuple

from localrl.envs.protocol import EnvFailure, EnvSession
from localrl.harness.experience import Experience
from localrl.recipe.scaffold import Scaffold
from localrl.records import Action, Episode, Task
from localrl.rollout.loop import Play, play
from localrl.rollout.requests import CompletionRequest, Completions
from localrl.rollout.spec import EpisodeSpec


class EpisodeJob(NamedTuple):
    task: Task
    seed: int
    guidance: dict[str, str] | None = None
    """It joins the scaffold that is kept for the task's kind, or replaces it. An empty text is left out."""


def scaffolded(scaffold: Scaffold | None) -> dict[str, str]:
    return {"scaffold": scaffold.text if scaffold else ""}


class EpisodeRunner:
    followers: Sequence["EpisodeRunner"] = ()
    """Those that can start once this has ended."""

    def __init__(self, spec: EpisodeSpec, job: EpisodeJob, experience: Experience) -> None:
        self.episode = Episode(job.task, spec.env.max_steps, spec.system)
        self.requests: list[CompletionRequest] = []
        self.guide(scaffolded(experience.scaffold_for(job.task.kind) if spec.harness.scaffolds else None))
        self.guide(job.guidance or {})
        self._spec = spec
        self._play: Play = play(self.episode, spec, experience, job.seed)
        self._game: EnvSession | None = None

    def guide(self, guidance: dict[str, str]) -> None:
        self.episode.guidance = {title: text for title, text in (self.episode.guidance | guidance).items() if text}

    def resume(self, answers: Completions | None) -> None:
        """Runs until replies are needed, or to the end, where there are no `requests`. It starts with no answers."""
        self.requests = []
        try:
            game = self._game or self._start()
            try:
                request = self._play.send(answers)
                while isinstance(request, Action):
                    request = self._play.send(game.step(request))
                self.requests = request
            except StopIteration:
                self._grade(game)
        except EnvFailure as failure:
            self.episode.ending, self.episode.error = "failed", str(failure)
        if not self.requests and self.episode.world is None:
            self.close()

    def close(self) -> None:
        game, self._game, self.episode.world = self._game, None, None
        if game:
            game.close()

    def _start(self) -> EnvSession:
        episode = self.episode
        game = self._game = self._spec.env.start(episode.task)
        episode.opening, episode.history, episode.world = game.opening, list(game.history), game.world
        if episode.history and episode.history[0]["role"] == "system":
            episode.system = self._spec.system_prompt(episode.history.pop(0)["content"])
        return game

    def _grade(self, game: EnvSession) -> None:
        episode = self.episode
        if episode.is_counted and (verdict := game.finish(episode)):
            episode.grade, episode.reason = verdict.score, verdict.reason
            if verdict.flagged or verdict.won:
                episode.ending = "flagged" if verdict.flagged else "won"
            elif episode.won:
                episode.ending = "lost"
