"""The loop. Each model is an ordinary run folder, and each step of a round is skipped if its result is there."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from localrl import console
from localrl.chat.format import RenderError
from localrl.commands.gate import judge_for
from localrl.commands.improve.folder import RoundFolder
from localrl.commands.improve.gathering import ServedExpert, batches, gather
from localrl.commands.improve.promotion import by_kind, decide, scores
from localrl.commands.improve.selection import kept_in, select
from localrl.commands.run.pipeline import run_recipe
from localrl.commands.serve import require_pool, service_of
from localrl.data.conversations import from_transcript
from localrl.data.demand import Predictor
from localrl.data.examples import Tokenizer
from localrl.data.gates import gate
from localrl.data.held_out import openings
from localrl.data.routing import outcomes_in
from localrl.data.transcripts import Transcript, read_rows
from localrl.envs.protocol import Environment
from localrl.errors import CheckError, InputError, RunError
from localrl.export.plan import ExportPlan
from localrl.files import claimed, read_json, write_json
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.improving import ImproveSettings
from localrl.recipe.loading import load_recipe
from localrl.recipe.schema import Recipe
from localrl.recipe.serving import TIERS
from localrl.recipe.sft import FitSettings
from localrl.recipe.stages import NO_TRAINING, POLICY_STAGES
from localrl.records import Episode, Task, derive_seed
from localrl.report.writing import write_or_warn
from localrl.rollout.demonstrations import played_once
from localrl.rollout.task_order import allocate, mixed, playable, quotas
from localrl.runs.folder import ROUNDS, ROUNDS_FORMAT, RunFolder
from localrl.runs.identity import affects_training, changed_keys, identity, may_change, with_newer_defaults
from localrl.runs.logs import read_episodes
from localrl.runtime.eval_models import local_model
from localrl.runtime.loading import Runtime, load_chat
from localrl.runtime.targets import Target
from localrl.serve.router import PoolModel
from localrl.train.validation import Validator

_SCORING = ("eval.tasks.", "eval.temperature", "eval.empty_experience", "harness.verify", "harness.attempts")
"""With these changed, a new model's scores could not be held against the best one's."""
_NOTHING_NEW = "Nothing new passed the gates with evidence of success, so nothing was trained."


def improve(recipe: Recipe, rounds: int, out: Path) -> dict[str, Any]:
    """`rounds` counts those that the folder has already."""
    if recipe.improve is None:
        raise InputError("The recipe has no improve section. Add one, or give improve={}.")
    if rounds < 1:
        raise InputError(f"--rounds must be 1 or more, not {rounds}.")
    with Runtime(recipe) as runtime:
        loop = _Loop(recipe, recipe.improve, runtime, out)
        with claimed(out, ROUNDS, "improve run"):
            return loop.run(rounds)


def validator_for(env: Environment, settings: EvalSettings | None, seed: int) -> Validator:
    """Rounds allocate and promote on its tasks, and never on the held-out ones, whose scores are reported."""
    validator = Validator(env, settings, seed, "promotion", most_training_tasks=128)
    if not (count := len(validator.tasks)):
        raise InputError(
            "improve compares models on tasks that it does not report, and all are held out. Lower env.held_out."
        )
    if validator.split == "train":
        console.say(f"No task is set aside for validation, so rounds allocate and promote on {count} training tasks.")
    return validator


class _Loop:
    def __init__(self, recipe: Recipe, settings: ImproveSettings, runtime: Runtime, out: Path) -> None:
        """Checks all that a later step will need, and writes nothing."""
        self._recipe, self._settings, self._engine, self._out = recipe, settings, runtime.engine, out
        for source in settings.logs:
            if next(read_rows(source), None) is None:
                raise InputError(f"improve.logs: {source} holds no conversations.")
        Predictor.load(settings.curriculum.router if settings.curriculum else None)
        if recipe.export:
            ExportPlan(recipe.export).require_support(recipe.model.name, runtime.chat)
        if settings.tasks:
            require_pool(recipe)
        self._validator = validator_for(runtime.engine.spec.env, recipe.eval, recipe.seed)
        gates = recipe.gates.model_copy(update={"require_goal": True})
        self._gates = gate.Gates(gates, openings(runtime.engine.spec.env), judge_for(gates))
        self._chat_for = cache(partial(load_chat, recipe.model, recipe.agent))

    def run(self, rounds: int) -> dict[str, Any]:
        state = self._adopt()
        run_recipe(self._scored(self._recipe.model_dump()), self._out / "start")
        if not state["best"]:
            self._save(state := state | {"best": "start", "start": self._held_out_scores("start")})
        for number in range(len(state["rounds"]) + 1, rounds + 1):
            console.say(f"Round {number} of {rounds}.")
            record = self._round(number, state)
            console.say(f"{'Promoted' if record['promoted'] else 'Not promoted'}. {record['reason']}")
            state["rounds"].append(record)
            state["best"] = record["run"] if record["promoted"] else state["best"]
            self._save(state)
        result = {key: value for key, value in state.items() if key != "settings"} | {"path": str(self._out)}
        try:
            return result | self._export(self._out / state["best"])
        except CheckError as failure:
            raise CheckError(str(failure), result | {"export": failure.result["export"]}) from None
        finally:
            write_or_warn(self._out)

    def _adopt(self) -> dict[str, Any]:
        settings = identity(self._recipe)
        state: dict[str, Any] = {"best": None, "start": None, "rounds": []}
        if (self._out / ROUNDS).is_file():
            state = read_json(self._out / ROUNDS, ROUNDS_FORMAT)
            changed = changed_keys(with_newer_defaults(state["settings"], self._recipe), settings)
            scoring = [
                key for key in changed if (key.startswith(_SCORING) and not may_change(key)) or affects_training(key)
            ]
            if state["best"] and scoring:
                raise InputError(
                    f"{self._out} began with another {scoring[0]}, and its models must stay comparable. "
                    "Name a new folder with --out."
                )
        self._save(state := state | {"settings": settings})
        return state

    def _save(self, state: dict[str, Any]) -> None:
        write_json(self._out / ROUNDS, ROUNDS_FORMAT, state)

    def _round(self, number: int, state: dict[str, Any]) -> dict[str, Any]:
        place, best = f"rounds/{number:03d}", state["best"]
        folder, before = RoundFolder(self._out / place), self._evidence(best)
        folder.adopt(state["settings"])
        if not folder.choice.is_file():
            choice = self._choose(folder, before, derive_seed(self._recipe.seed, "round", number), state)
            write_json(folder.choice, ROUNDS_FORMAT, {"choice": choice})
        record = {"round": number, "from": best, "run": None, "scores": None, "decided_on": self._validator.split}
        record |= read_json(folder.choice, ROUNDS_FORMAT)["choice"]
        if not any(record["learned_from"].values()):
            return record | {"promoted": False, "reason": _NOTHING_NEW}
        run_recipe(self._training(best, folder.data), folder.run, home=self._out)
        run = f"{place}/run"
        decision = decide(before, self._evidence(run), self._settings)
        decision["reason"] += (
            f" These are {'validation' if self._validator.split == 'validation' else 'training'} tasks."
        )
        return record | {"run": run, "scores": self._held_out_scores(run)} | decision

    def _choose(self, folder: RoundFolder, before: list[Episode], seed: int, state: dict[str, Any]) -> dict[str, Any]:
        """Allocates, gathers, gates and selects."""
        settings, tasks = self._settings, self._engine.spec.env.tasks("train")
        results = by_kind(before)
        kinds = sorted({task.kind for task in tasks} or results.keys())
        shares = allocate({kind: results.get(kind, (0, 0)) for kind in kinds}, settings.floor)
        counts, logs = quotas(shares, settings.tasks), batches(folder.logs, settings.tasks)
        if not all(path.is_dir() for path in logs):
            played = playable(self._engine.spec.env, mixed(tasks, counts, settings.tasks, seed), seed)
            self._gather(state["best"], played, seed, folder.logs)
        sources = [*settings.logs, *(str(path) for path in logs if any(path.iterdir()))]
        if not folder.gates.is_dir():
            self._gates.run(sources, folder.gates)
        report, outcomes = read_json(folder.gates / gate.REPORT, gate.FORMAT), outcomes_in(sources)
        predictor = Predictor.fit(outcomes) if outcomes else Predictor.load(None)
        predictor.save(folder.router)
        obstacle = partial(self._obstacle, set(self._learned(state)))
        chosen = select(folder.gates / gate.KEPT, shares, settings.examples, obstacle, predictor, seed, folder.data)
        chosen["left_out"] |= report["rejected_by"]
        return {"shares": shares, "tasks": counts, "rows": report["rows"]} | chosen

    def _obstacle(self, learned: set[str], transcript: Transcript) -> str:
        if transcript.labels.id in learned:
            return "already_learned"
        conversation = from_transcript(transcript)
        tokenizer = Tokenizer(self._chat_for(conversation.uses_tools), self._recipe.model.max_length, split_long=True)
        try:
            return "" if tokenizer.example(conversation) else "too_long"
        except RenderError:
            return "refused_by_template"

    def _gather(self, best: str, tasks: list[Task], seed: int, folder: Path) -> None:
        recipe = Recipe.model_validate(self._continuing(best) | {"improve": self._settings})
        expert = [PoolModel("expert", TIERS, ServedExpert(self._engine.spec))] if self._settings.expert else []
        recipe = recipe.model_copy(update={"harness": recipe.harness.in_training()})
        with service_of(recipe, Target(recipe.model.adapter or recipe.model.name), others=expert) as service:
            gather(service, self._engine, tasks, self._settings.temperature, seed, folder)

    def _learned(self, state: dict[str, Any]) -> Iterator[str]:
        """What the best model has been trained on."""
        for record in (record for record in state["rounds"] if record["promoted"]):
            yield from (one.labels.id for one in kept_in(RoundFolder((self._out / record["run"]).parent).data))

    def _continuing(self, best: str) -> dict[str, Any]:
        """The recipe, with no training, from the best model's adapter and experience."""
        raw: dict[str, Any] = self._recipe.model_dump() | NO_TRAINING
        run = RunFolder((self._out / best).resolve())
        for stage in run.trained_stages()[-1:]:
            raw["model"]["adapter"] = str(run.adapter(stage))
            raw["harness"]["experience_file"] = str(run.experience(stage))
        verify, verifier = raw["harness"]["verify"], RunFolder((self._out / "start").resolve()).adapter("verifier")
        if verify and verify["by"] == "adapter" and not verify["adapter"]:
            verify["adapter"] = str(verifier)
        return raw

    def _training(self, best: str, data: Path) -> Recipe:
        raw, sources = self._continuing(best), [str(data.resolve())]
        raw["sft"] = self._settings.model_dump(include={*FitSettings.model_fields, "curriculum"}) | {"data": sources}
        if self._recipe.distill and sum(1 for _ in kept_in(data)) > 1:
            raw["distill"] = self._recipe.distill.model_dump() | {"data": sources}
        return self._scored(raw)

    def _scored(self, raw: dict[str, Any]) -> Recipe:
        """Only the last model is scored, and only the best of all is exported."""
        last = [stage for stage in POLICY_STAGES if raw[stage]] or ["start" if raw["model"]["adapter"] else "base"]
        scoring = raw["eval"] | {"models": last[-1:], "runs": 1, "harnesses": {}, "ablate": False}
        return Recipe.model_validate(raw | {"eval": scoring, "export": None, "improve": None})

    def _evidence(self, run: str) -> list[Episode]:
        """The episodes of a run's model that allocate and promote."""

        def play() -> list[Episode]:
            recipe = Recipe.model_validate(self._continuing(run))
            adapter = Path(recipe.model.adapter) if recipe.model.adapter else None
            with Runtime(recipe) as runtime:
                engine = runtime.evaluator(recipe.harness)
                with local_model(runtime, "start", adapter, recipe.eval or EvalSettings()).playing() as agent:
                    return self._validator.play(engine, agent, runtime.experience)

        episodes = played_once(self._out / run / "promotion.jsonl", play)
        if all(episode.failed for episode in episodes):
            raise RunError(f"No task could be played to compare the models. The first: {episodes[0].error}")
        return episodes

    def _held_out_scores(self, run: str) -> dict[str, Any]:
        """They are reported, and decide nothing."""
        folder = RunFolder(self._out / run)
        (name,) = folder.summary().eval
        return scores(read_episodes(folder.episodes / f"eval-{name}.jsonl"))

    def _export(self, best: Path) -> dict[str, Any]:
        if self._recipe.export is None:
            return {}
        recipe = load_recipe(RunFolder(best).recipe).model_copy(update={"export": self._recipe.export})
        return {key: value for key, value in run_recipe(recipe, best, home=self._out).items() if key == "export"}
