"""An episode and its game."""

from collections.abc import Sequence
from typing import NamedTuple

from localrl.envs.protocol import EnvFailure, Game
from localrl.harness.experience import Experience
from localrl.recipe.scaffold import Scaffold
from localrl.records import Action, Episode, Task
from localrl.rollout.asks import Answers, Ask
from localrl.rollout.loop import Play, play
from localrl.rollout.rules import Rules


class Job(NamedTuple):
    task: Task
    seed: int
    guidance: dict[str, str] | None = None
    """It joins the scaffold that is kept for the task's kind, or replaces it. An empty text is left out."""


def scaffolded(scaffold: Scaffold | None) -> dict[str, str]:
    return {"scaffold": scaffold.text if scaffold else ""}


class Seat:
    followers: Sequence["Seat"] = ()
    """Those that can start once this has ended."""

    def __init__(self, rules: Rules, job: Job, experience: Experience) -> None:
        self.episode = Episode(job.task, rules.env.max_steps, rules.system)
        self.asks: list[Ask] = []
        self.guide(scaffolded(experience.scaffold_for(job.task.kind) if rules.harness.scaffolds else None))
        self.guide(job.guidance or {})
        self._rules = rules
        self._play: Play = play(self.episode, rules, experience, job.seed)
        self._game: Game | None = None

    def guide(self, guidance: dict[str, str]) -> None:
        self.episode.guidance = {title: text for title, text in (self.episode.guidance | guidance).items() if text}

    def resume(self, answers: Answers | None) -> None:
        """Runs until replies are needed, or to the end, where there are no `asks`. It starts with no answers."""
        self.asks = []
        try:
            game = self._game or self._start()
            try:
                request = self._play.send(answers)
                while isinstance(request, Action):
                    request = self._play.send(game.step(request))
                self.asks = request
            except StopIteration:
                self._grade(game)
        except EnvFailure as failure:
            self.episode.ending, self.episode.error = "failed", str(failure)
        if not self.asks and self.episode.world is None:
            self.close()

    def close(self) -> None:
        game, self._game, self.episode.world = self._game, None, None
        if game:
            game.close()

    def _start(self) -> Game:
        episode = self.episode
        game = self._game = self._rules.env.start(episode.task)
        episode.opening, episode.history, episode.world = game.opening, list(game.history), game.world
        if episode.history and episode.history[0]["role"] == "system":
            episode.system = self._rules.system_prompt(episode.history.pop(0)["content"])
        return game

    def _grade(self, game: Game) -> None:
        episode = self.episode
        if episode.is_counted and (verdict := game.finish(episode)):
            episode.grade, episode.reason = verdict.score, verdict.reason
            if verdict.flagged or verdict.won:
                episode.ending = "flagged" if verdict.flagged else "won"
            elif episode.won:
                episode.ending = "lost"
