"""A run's evaluation. Each stage's model recalls its own experience, and the base that of the last stage."""

from pathlib import Path
from typing import Any

from localrl import console
from localrl.errors import RunError
from localrl.files import fingerprint, publish, read_json, remove, write_json
from localrl.harness.experience import Experience
from localrl.records import Episode
from localrl.runs.folder import FORMAT, RunFolder
from localrl.runs.identity import evaluation_identity
from localrl.runs.logs import write_episodes
from localrl.runtime.workbench import Workbench

_AFTER_TRAINING = ("harness.verify.", "harness.attempts.", "verifier")
"""What can change in a finished run, besides the `eval` section."""
_LEAST_WORTH = 0.1
"""A call that is less likely than this to change the next actions is marked as needless, at any price."""


class EvalStage:
    def __init__(self, bench: Workbench, folder: RunFolder, adapters: dict[str, Path]) -> None:
        assert bench.recipe.eval
        self._bench = bench
        self._folder = folder
        self._settings = bench.recipe.eval
        self._models = bench.models_to_score(adapters)

    def require_verifiers(self) -> None:
        bench = self._bench
        if not self._models.keys() <= self._folder.summary()["eval"].keys():
            bench.evaluator(bench.recipe.harness)
        if self._settings.compares:
            from localrl.evaluation.grid import harnesses

            for column in harnesses(bench.recipe, self._settings, bench.experience):
                bench.evaluator(column.recipe.harness)

    def record(self) -> None:
        bench, folder, summary = self._bench, self._folder, self._folder.summary()
        played = evaluation_identity(bench.recipe, bench.auxiliary.own_verifier)
        protocol = self._settings.model_dump(include={"tasks", "temperature", "empty_experience"})
        protocol |= {key: value for key, value in played.items() if key.startswith(_AFTER_TRAINING)}
        if summary["eval"] and summary.get("eval_settings") != protocol:
            self._replace_scores(protocol)
        for name in [name for name in self._models if name not in folder.summary()["eval"]]:
            score = self._score(name, folder.episodes)
            with folder.editing_summary() as summary:
                summary["eval"][name], summary["eval_settings"] = score, protocol
        if self._settings.compares:
            self._compare(bench.experience_in(folder))
        elif "comparison" in summary:
            with folder.editing_summary() as summary:
                del summary["comparison"]

    def _replace_scores(self, protocol: dict[str, Any]) -> None:
        """The old ones stay until every model has a new one."""
        folder = self._folder
        waiting = folder.new_scores / fingerprint(protocol)
        for name in self._models:
            if not (waiting / f"{name}.json").is_file():
                write_json(waiting / f"{name}.json", FORMAT, {"score": self._score(name, waiting)})
        for path in waiting.glob("eval-*.jsonl"):
            publish(path, folder.episodes / path.name)
        with folder.editing_summary() as summary:
            summary["eval"] = {name: read_json(waiting / f"{name}.json", FORMAT)["score"] for name in self._models}
            summary["eval_settings"] = protocol
        remove(folder.new_scores)

    def _score(self, name: str, episodes_folder: Path) -> dict[str, Any]:
        bench, adapter = self._bench, self._models[name]
        with self._folder.timed("eval"):
            score, episodes = bench.score(bench.eval_model(name, adapter), bench.experience_in(self._folder, name))
            if name == list(self._models)[-1]:
                self._mark_needless_calls(adapter, episodes)
            write_episodes(episodes_folder / f"eval-{name}.jsonl", episodes)
        return score

    def _mark_needless_calls(self, adapter: Path | None, episodes: list[Episode]) -> None:
        """For the report. It takes about as long as playing did, so only the last model's wins are reviewed."""
        from localrl.train.grpo.counterfactual import Counterfactual
        from localrl.train.grpo.hindsight import Hindsight

        bench = self._bench
        counterfactual = Counterfactual(
            bench.chat, bench.evaluator(bench.recipe.harness).spec, bench.recipe.model.max_length
        )
        wins = [(e, {n: _LEAST_WORTH for n, turn in enumerate(e.turns) if turn.harness}) for e in episodes if e.won]
        try:
            with bench.running(adapter) as policy:
                Hindsight(policy, counterfactual).review(wins)
        except RunError as error:  # The scores matter more.
            console.warn(f"The report will not mark needless calls. {error}")
            for turn in (turn for episode in episodes for turn in episode.turns):
                turn.value, turn.needless = None, False

    def _compare(self, experience: Experience) -> None:
        from localrl.evaluation.grid import Grid, harnesses

        bench, folder = self._bench, self._folder
        grid = Grid(
            harnesses(bench.recipe, self._settings, experience),
            self._settings,
            folder.comparison,
            bench.auxiliary.own_verifier,
        )
        with folder.timed("comparison"), grid.claimed():
            for name, adapter in self._models.items():
                grid.play(bench.eval_model(name, adapter))
            result = grid.result()
        with folder.editing_summary() as summary:
            summary["comparison"] = result
