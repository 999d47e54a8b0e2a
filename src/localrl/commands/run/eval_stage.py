"""A run's evaluation. Each stage's model recalls its own experience, and the base that of the last stage."""

from pathlib import Path
from typing import Any

from localrl import console
from localrl.commands.run.stage import Stage, planned_adapters
from localrl.errors import RunError
from localrl.evaluation.grid import Grid, harnesses
from localrl.files import fingerprint, publish, read_json, remove, write_json
from localrl.harness.experience import Experience
from localrl.recipe.evaluation import EvalSettings
from localrl.records import Episode
from localrl.runs.folder import FORMAT
from localrl.runs.identity import evaluation_identity
from localrl.runs.logs import write_episodes
from localrl.runtime.eval_models import local_model, models_to_score, score_model

_AFTER_TRAINING = ("harness.verify.", "harness.attempts.", "verifier")
"""What can change in a finished run, besides the `eval` section."""
_LEAST_WORTH = 0.1
"""A call that is less likely than this to change the next actions is marked as needless, at any price."""


class EvalStage(Stage[EvalSettings]):
    """Scores each model on the held-out tasks, and compares harnesses if the settings ask for it."""

    def __post_init__(self) -> None:
        recipe = self.runtime.recipe
        self._models = models_to_score(self.settings, recipe.model.adapter, planned_adapters(recipe, self.folder))

    def check(self) -> None:
        """A verifier is first used after all training, which is late to learn that it cannot be."""
        runtime = self.runtime
        if not self._models.keys() <= self.folder.summary().eval.keys():
            runtime.evaluator(runtime.recipe.harness)
        if self.settings.compares:
            for column in harnesses(runtime.recipe, self.settings, runtime.experience):
                runtime.evaluator(column.recipe.harness)

    def run(self) -> None:
        runtime, folder, summary = self.runtime, self.folder, self.folder.summary()
        played = evaluation_identity(runtime.recipe, runtime.auxiliary.own_verifier)
        protocol = self.settings.model_dump(include={"tasks", "temperature", "empty_experience"})
        protocol |= {key: value for key, value in played.items() if key.startswith(_AFTER_TRAINING)}
        if summary.eval and summary.eval_settings != protocol:
            self._replace_scores(protocol)
        for name in [name for name in self._models if name not in folder.summary().eval]:
            score = self._score(name, folder.episodes)
            with folder.editing_summary() as summary:
                summary.eval[name], summary.eval_settings = score, protocol
        if self.settings.compares:
            self._compare(self.experience())
        elif summary.comparison is not None:
            with folder.editing_summary() as summary:
                summary.comparison = None
        folder.trackers.send("eval", 0, {model: score["splits"] for model, score in folder.summary().eval.items()})

    def _replace_scores(self, protocol: dict[str, Any]) -> None:
        """The old ones stay until every model has a new one."""
        folder = self.folder
        waiting = folder.new_scores / fingerprint(protocol)
        for name in self._models:
            if not (waiting / f"{name}.json").is_file():
                write_json(waiting / f"{name}.json", FORMAT, {"score": self._score(name, waiting)})
        for path in waiting.glob("eval-*.jsonl"):
            publish(path, folder.episodes / path.name)
        with folder.editing_summary() as summary:
            summary.eval = {name: read_json(waiting / f"{name}.json", FORMAT)["score"] for name in self._models}
            summary.eval_settings = protocol
        remove(folder.new_scores)

    def _score(self, name: str, episodes_folder: Path) -> dict[str, Any]:
        runtime, adapter = self.runtime, self._models[name]
        with self.folder.timed("eval"):
            model = local_model(runtime, name, adapter, self.settings)
            score, episodes = score_model(runtime, model, self.experience(name), self.settings)
            if name == list(self._models)[-1]:
                self._mark_needless_calls(adapter, episodes)
            write_episodes(episodes_folder / f"eval-{name}.jsonl", episodes)
        return score

    def _mark_needless_calls(self, adapter: Path | None, episodes: list[Episode]) -> None:
        """For the report. It takes about as long as playing did, so only the last model's wins are reviewed."""
        from localrl.train.grpo.counterfactual import Counterfactual
        from localrl.train.grpo.hindsight import Hindsight

        runtime = self.runtime
        counterfactual = Counterfactual(
            runtime.chat, runtime.evaluator(runtime.recipe.harness).spec, runtime.recipe.model.max_length
        )
        wins = [(e, {n: _LEAST_WORTH for n, turn in enumerate(e.turns) if turn.harness}) for e in episodes if e.won]
        try:
            with runtime.running(adapter) as policy:
                Hindsight(policy, counterfactual).review(wins)
        except RunError as error:  # The scores matter more.
            console.warn(f"The report will not mark needless calls. {error}")
            for turn in (turn for episode in episodes for turn in episode.turns):
                turn.value, turn.needless = None, False

    def _compare(self, experience: Experience) -> None:
        runtime, folder = self.runtime, self.folder
        columns = harnesses(runtime.recipe, self.settings, experience)
        grid = Grid(columns, self.settings, folder.comparison, runtime.auxiliary.own_verifier)
        with folder.timed("comparison"), grid.claimed():
            for name, adapter in self._models.items():
                grid.play(local_model(runtime, name, adapter, self.settings))
            result = grid.result()
        with folder.editing_summary() as summary:
            summary.comparison = result
