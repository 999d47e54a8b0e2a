"""Plays models under harnesses, on the same tasks and seeds. Episodes are saved, and none is played twice."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

from localrl import console
from localrl.errors import InputError
from localrl.evaluation.comparison import Cell, EpisodeScore, compare
from localrl.evaluation.scores import eval_job, held_out, mention_trouble, require_enough_played, tokens_of
from localrl.files import claimed, fingerprint, remove, write_json, write_text
from localrl.harness.experience import Experience
from localrl.harness.workspace import is_on
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.loading import variant, variants
from localrl.recipe.schema import Recipe
from localrl.records import HARNESS_PARAMETERS, Episode
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Agent
from localrl.rollout.runner import EpisodeJob
from localrl.rollout.search.attempts import attempt
from localrl.runs.identity import evaluation_identity
from localrl.runs.logs import read_episodes, write_episodes

FORMAT = 1
_RESULT = "comparison.json"
_UNFINISHED = ".unfinished"
_BATCHES_PER_FILE = 2


@dataclass(frozen=True)
class EvalModel:
    """A model to evaluate, which is loaded only when it has to play."""

    name: str
    identity: str
    """It changes when the weights do, unless they `may_change`."""
    playing: Callable[[], AbstractContextManager[Agent]]
    engine: Callable[[HarnessSettings], RolloutEngine]
    check: Callable[[], object] = lambda: None
    """Finds what would stop it from playing, where that is quick."""
    experience: Experience | None = None
    """Its own, where it is one of a run's models. In a comparison, all recall the same."""
    may_change: bool = False
    """As behind an endpoint. Its episodes are then reused only to finish the comparison that played them."""


@dataclass(frozen=True)
class Harness:
    """One column of a comparison: a variant of the recipe, and the experience that it recalls."""

    name: str
    recipe: Recipe
    experience: Experience
    without: str = ""
    """The action that it takes away from the first, in an ablation."""


def harnesses(recipe: Recipe, settings: EvalSettings, experience: Experience) -> list[Harness]:
    """Each recalls `experience`, unless it names its own."""
    result = []
    for name, own in variants(recipe).items():
        recalled = experience.with_entries(()) if settings.empty_experience else experience
        if "experience_file" in settings.harnesses.get(name, ()):
            file = own.harness.experience_file
            recalled = Experience.load(Path(file)) if file else Experience()
        result.append(Harness(name, own, recalled))
    first = result[0]
    actions = [name for name in HARNESS_PARAMETERS if settings.ablate and is_on(name, first.recipe.harness)]
    if settings.ablate and not actions:
        raise InputError(f"eval.ablate takes actions away from the harness '{first.name}', which has none.")
    for action in actions:
        name = f"{first.name} without {action}"
        less = variant(first.recipe, name, {"without": [*first.recipe.harness.without, action]})
        # Experience is frozen in evaluation, so `note` is worth what earlier notes are.
        kept = (entry for entry in first.experience.entries if entry.kind != "note" or action != "note")
        result.append(Harness(name, less, first.experience.with_entries(kept), action))
    return result


class Grid:
    """Plays each model under each harness, and compares the results."""

    def __init__(self, columns: list[Harness], settings: EvalSettings, folder: Path, verifier: Path | None) -> None:
        """`verifier` is the run's own."""
        self._columns = columns
        self._settings = settings
        self._folder = folder
        self._verifier = verifier
        self._cells: list[Cell] = []
        self._reused = 0
        self._attempt, self._resumed = uuid4().hex, False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with claimed(self._folder, _RESULT, "comparison"):
            write_json(self._folder / _RESULT, FORMAT, {})
            self._resumed = (unfinished := self._folder / _UNFINISHED).is_file()
            self._attempt = unfinished.read_text() if self._resumed else self._attempt
            write_text(unfinished, self._attempt)
            for column in self._columns:
                solved = any(entry.kind == "solution" for entry in column.experience.entries)
                if column.recipe.harness.skills and not solved:
                    console.warn(f"'{column.name}' has no skills to show. A run with harness.skills saves them.")
            yield

    def play(self, eval_model: EvalModel) -> None:
        """The model is loaded only if there is something left to play."""
        with ExitStack() as stack:
            agent = cache(lambda: stack.enter_context(eval_model.playing()))
            for column in self._columns:
                self._play_column(eval_model, column, agent)

    def result(self) -> dict[str, Any]:
        if self._reused:
            console.say(f"{self._reused} episodes were read from {self._folder}. Delete it to play them again.")
        settings = {
            column.name: column.recipe.harness.model_dump(exclude={"experience_file"})
            | {"experience_digest": column.experience.digest}
            for column in self._columns
        }
        ablated = {column.name: column.without for column in self._columns if column.without}
        result = {"path": str(self._folder), "harnesses": settings, **compare(self._cells, ablated)}
        write_json(self._folder / _RESULT, FORMAT, result)
        if self._resumed or not any(cell.failed for cell in self._cells):
            remove(self._folder / _UNFINISHED)
        return result

    def _play_column(self, eval_model: EvalModel, column: Harness, agent: Callable[[], Agent]) -> None:
        recipe, engine = column.recipe, eval_model.engine(column.recipe.harness)
        identity = eval_model.identity + self._attempt * eval_model.may_change
        key = fingerprint(identity, evaluation_identity(recipe, self._verifier), column.experience.digest)
        splits = held_out(engine.spec.env, self._settings)
        runs = range(self._settings.runs)
        total = len(runs) * sum(map(len, splits.values()))
        with console.progress(f"{eval_model.name}, {column.name}", total) as advance:

            def play(jobs: list[EpisodeJob]) -> list[Episode]:
                return attempt(engine, jobs, agent(), column.experience, lambda episode: None)

            for split, tasks in splits.items():
                cell = Cell(eval_model.name, column.name, split, key, len(runs))
                size = _BATCHES_PER_FILE * recipe.agent.parallel
                for run in runs:
                    jobs = [eval_job(task, recipe.seed, run) for task in tasks]
                    episodes = self._played(f"{key}/{split}-{run + 1}", jobs, size, play, advance)
                    require_enough_played(eval_model.name, split, episodes)
                    mention_trouble(episodes)
                    cell.failed += sum(episode.failed for episode in episodes)
                    for episode in (episode for episode in episodes if not episode.failed):
                        cell.results.setdefault(episode.task.id, []).append(_result(episode))
                self._cells.append(cell)

    def _played(
        self,
        name: str,
        jobs: list[EpisodeJob],
        size: int,
        play: Callable[[list[EpisodeJob]], list[Episode]],
        advance: Callable[[int, str], None],
    ) -> list[Episode]:
        """What an outage spoiled is played again the next time."""
        files = sorted(self._folder.glob(f"episodes/{name}-*.jsonl"))
        saved = (episode for path in files for episode in read_episodes(path))
        done = {e.task.id: e for e in saved if not e.failed}
        left = [job for job in jobs if job.task.id not in done]
        self._reused += len(jobs) - len(left)
        advance(len(jobs) - len(left), "")
        last = int(files[-1].stem.rpartition("-")[2]) if files else 0
        for number, start in enumerate(range(0, len(left), size), last + 1):
            episodes = play(left[start : start + size])
            write_episodes(self._folder / f"episodes/{name}-{number:06d}.jsonl", episodes)
            done |= {episode.task.id: episode for episode in episodes}
            advance(len(episodes), "")
        return [done[job.task.id] for job in jobs]


def _result(episode: Episode) -> EpisodeScore:
    costs = {name: episode.extra.get(name, 0) for name in ("verifier_calls", "unreadable")}
    costs |= {"harness_calls": episode.harness_calls, "steps": len(episode.turns), "tokens": tokens_of(episode)}
    costs["tool_calls"] = episode.tool_calls
    by_name = Counter(call.name for turn in episode.turns for call in turn.tool_calls)
    return EpisodeScore(episode.task.kind, {"success": int(episode.won), **costs}, by_name)
