"""The run folder: where things are, who holds it, and which recipe it belongs to."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from localrl import console
from localrl.errors import InputError
from localrl.files import claimed, fingerprint, read_json, remove, require_claimable, set_aside, write_json, write_text
from localrl.recipe import paths, yaml_io
from localrl.recipe.schema import Recipe
from localrl.recipe.stages import POLICY_STAGES, TRAINING_STAGES, undoing
from localrl.runs.checkpoints import GRPO_STATE, Checkpoints
from localrl.runs.identity import (
    affects_training,
    affects_verifier_data,
    blamed_code,
    changed_keys,
    identity,
    is_edit,
    is_pinned,
    open_to_change,
    with_newer_defaults,
)
from localrl.runs.logs import MetricsLog, read_metrics
from localrl.runs.summary import Summary, versions
from localrl.runs.trackers import Trackers

FORMAT = 1
ROUNDS, ROUNDS_FORMAT = "improve.json", 1
"""The record of `localrl improve`, in the folder that holds its runs."""


class RunFolder:
    """The folder of one run: the paths of its files, its summary, and the check that it resumes the same recipe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.metrics = path / "metrics.jsonl"
        self.episodes = path / "episodes"
        self.export = path / "export"
        self.new_scores = path / ".new-scores"
        self.comparison = path / "comparison"
        self.trackers = Trackers(path)
        self._identity = path / "run.json"
        self._summary = path / "summary.json"

    def exists(self) -> bool:
        return self._identity.is_file()

    def require_claimable(self) -> None:
        require_claimable(self.path, self._identity.name, "run")

    def settings_in_training(self) -> dict[str, Any]:
        """The run's settings by dotted key, once a stage has saved some training. Before that there are none."""
        has_begun = self.exists() and self._reached() not in (None, "demonstrations")
        return dict(read_json(self._identity, FORMAT)["settings"]) if has_begun else {}

    def adapter(self, stage: str) -> Path:
        """Appears when the stage has finished."""
        return self.path / stage / "adapter"

    def undone_adapter(self, stage: str) -> Path:
        """What SFT or distillation trained, where that was worse than its start."""
        return self.path / stage / "undone"

    def experience(self, stage: str) -> Path:
        """The experience as the stage left it."""
        return self.path / stage / "experience.json"

    def reference(self, stage: str) -> Path:
        """The trained model's log-probs, which exports are checked against."""
        return self.path / stage / "reference.safetensors"

    def checkpoints(self, stage: str) -> Checkpoints:
        return Checkpoints(self.path / stage / "checkpoints")

    def log(self, stage: str, resumed_at: int) -> MetricsLog:
        return MetricsLog(self.metrics, stage, resumed_at, self.trackers.send)

    def forget_episodes_after(self, step: int) -> None:
        """Those of GRPO's steps that no checkpoint holds."""
        for path in (*self.episodes.glob("grpo-*.jsonl"), *self.episodes.glob("scaffolds-*.jsonl")):
            if (number := path.stem.partition("-")[2]).isdecimal() and int(number) > step:
                path.unlink()

    def tidy_checkpoints(self) -> None:
        """Deletes those of finished stages, but for GRPO's last and best, from which it can be given more steps."""
        for stage in TRAINING_STAGES:
            if stage != "grpo" and self.adapter(stage).is_dir():
                self.checkpoints(stage).clear()
        if self.adapter("grpo").is_dir() and (ended := self.summary().grpo):
            self.checkpoints("grpo").keep_only(ended["steps"], ended["kept_step"])

    def trained_stages(self) -> list[str]:
        return [stage for stage in POLICY_STAGES if self.adapter(stage).is_dir()]

    def summary(self) -> Summary:
        if self._summary.is_file():
            return Summary.from_dict(read_json(self._summary, FORMAT))
        return Summary(FORMAT, versions())

    @contextmanager
    def editing_summary(self) -> Iterator[Summary]:
        summary = self.summary()
        yield summary
        write_json(self._summary, FORMAT, summary.as_dict())

    def record_validation(self, stage: str, evidence: str, kept: str, last: str, undone: bool) -> None:
        """`kept` and `last` describe two models. A stage is `undone` where it hands on the one that it was given."""
        with self.editing_summary() as summary:
            outcome = {"evidence": evidence, "kept": kept, "last": last, "undone": undone}
            summary.validation = (summary.validation or {}) | {stage: outcome}
        if undone:
            console.warn(undoing(stage, outcome))

    def undone_stages(self) -> list[str]:
        return [stage for stage, outcome in (self.summary().validation or {}).items() if outcome["undone"]]

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Adds the block's time to the stage's, so that a resumed stage counts every part that ended cleanly."""
        started = time.monotonic()
        try:
            yield
        except KeyboardInterrupt:
            self._add_seconds(stage, time.monotonic() - started)
            raise
        self._add_seconds(stage, time.monotonic() - started)

    @contextmanager
    def claimed(self, recipe: Recipe, home: Path | None = None) -> Iterator[None]:
        """Paths within `home` are saved as relative ones, so that it can be moved as a whole."""
        with claimed(self.path, self._identity.name, "run"):
            raw = recipe.model_dump()
            for setting in paths.path_settings(raw):
                if home and Path(setting.value).is_relative_to(home.resolve()):
                    setting.set(os.path.relpath(setting.value, self.path.resolve()))
            text, is_edited = yaml_io.dump(raw), self._recipe_is_edited()
            self._adopt(recipe, fingerprint(text))
            if not self.recipe.is_file() or yaml_io.read(self.recipe) != raw:  # Or the user's comments would go.
                if is_edited:
                    console.say(f"The edited {self.recipe.name} is now {set_aside(self.recipe, self.path)}.")
                write_text(self.recipe, text)
            self._record_paths(raw)
            yield

    def _recipe_is_edited(self) -> bool:
        """Where no digest of it was recorded, only comments and layout can show that."""
        if not self.recipe.is_file():
            return False
        written = read_json(self._identity, FORMAT).get("recipe_digest") if self.exists() else None
        written = written or fingerprint(yaml_io.dump(yaml_io.read(self.recipe)))
        return fingerprint(self.recipe.read_text(encoding="utf-8", errors="replace")) != written

    def _record_paths(self, raw: dict[str, Any]) -> None:
        """So that the run can be moved with its project, or alone. Adapters may still name an earlier place."""
        record = self.path / paths.RELATIVE_PATHS
        earlier = read_json(record, paths.FORMAT)["paths"] if record.is_file() else {}
        if ways := earlier | paths.relative_paths(raw, self.path):
            write_json(record, paths.FORMAT, {"paths": ways})

    def _adopt(self, recipe: Recipe, recipe_digest: str) -> None:
        settings, reached = identity(recipe), self._reached()
        if self.exists() and (reached or any(self.episodes.glob("verifier-*"))):
            old = with_newer_defaults(stored := read_json(self._identity, FORMAT)["settings"], recipe)
            moved = paths.moved_paths(self.path)
            old |= {key: moved[value] for key, value in old.items() if isinstance(value, str) and value in moved}
            changed = changed_keys(old, settings)
            done = self._grpo_steps_done(stored["grpo.steps"]) if self._has_saved("grpo") else 0
            free = open_to_change(stored, settings, done) if done else set()
            free |= blamed_code(recipe, self.summary().error or "")
            if refused := [key for key in changed if is_pinned(key, reached) and key not in free]:
                lines = "".join(f"\n  {key}: {old.get(key)} -> {settings.get(key)}" for key in refused[:10])
                edited = any(is_edit(old.get(key), settings.get(key)) for key in refused)
                raise InputError(f"{self.path} holds a run of a different recipe:{lines}\n{self._ways_on(edited, old)}")
            new_hours, finished = "grpo.max_hours" in changed, self.adapter("grpo").is_dir()
            goes_on = bool(done) and done < settings["grpo.steps"] and (new_hours or "grpo.steps" in changed)
            if goes_on and finished and done < stored["grpo.steps"] and not new_hours:
                raise InputError(f"grpo.max_hours ended this run at step {done}. Raise that too, to go on.")
            console.say(f"Resuming {self.path}" + (f", with new values for {', '.join(changed)}." if changed else "."))
            if any(map(affects_verifier_data, changed)):
                for path in self.episodes.glob("verifier-*"):  # Other candidates, or another teacher.
                    path.unlink()
            if goes_on or any(map(affects_training, changed)):
                self._forget_results()
                if reached in ("demonstrations", "sft", "distill"):
                    self.forget_episodes_after(0)
            if goes_on and finished:
                self._forget_verifier()
                self._reopen_grpo(done)
        if self.summary().error is not None:
            with self.editing_summary() as summary:
                summary.error = None
        self.tidy_checkpoints()
        write_json(self._identity, FORMAT, {"settings": settings, "recipe_digest": recipe_digest})

    def _grpo_steps_done(self, planned: int) -> int:
        if self.adapter("grpo").is_dir():
            return (self.summary().grpo or {}).get("steps", planned)
        return self.checkpoints("grpo").steps()[-1]

    def _reopen_grpo(self, last: int) -> None:
        """Takes back its adapter, once a checkpoint holds the weights. Where none does, the optimizer starts afresh."""
        checkpoints, ended = self.checkpoints("grpo"), self.summary().grpo or {}
        states = [row["reward_state"] for row in read_metrics(self.metrics) if "reward_state" in row]
        if (export := self.adapter("grpo") / "export").exists():
            console.say(f"The export of GRPO's adapter so far is now {set_aside(export, self.path / 'grpo')}.")
        for step in sorted({ended.get("kept_step") or last, last}):
            if checkpoints.damage(step):
                with checkpoints.saving(step) as partial:
                    shutil.copytree(self.adapter("grpo"), partial)
                    shutil.copyfile(self.experience("grpo"), partial / "experience.json")
                    write_json(partial / GRPO_STATE, FORMAT, {"rewards": states[-1] if states else {}})
        remove(self.adapter("grpo"))

    def _forget_verifier(self) -> None:
        """It learned from the replies of a policy that is about to change."""
        with self.editing_summary() as summary:
            summary.verifier = None
        for path in (*self.episodes.glob("verifier-*"), self.adapter("verifier").parent):
            remove(path)

    def _has_saved(self, stage: str) -> bool:
        return self.adapter(stage).is_dir() or bool(self.checkpoints(stage).steps())

    def _reached(self) -> str | None:
        """The last stage that has saved any work."""
        if saved := [stage for stage in TRAINING_STAGES if self._has_saved(stage)]:
            return saved[-1]
        if self.summary().eval or self.export.exists():
            return "sft"
        return "demonstrations" if any(self.episodes.glob("demonstrations-*")) else None

    def _ways_on(self, edited: bool, old: dict[str, Any]) -> str:
        first = "put the edited files back as they were, and " if edited else ""
        ways = f"Name a new folder with --out, or {first}resume the old run with: localrl run {self.recipe}"
        if "sft" in self.trained_stages():
            ways += (
                "\nA new run can reuse this one's SFT, with: "
                f"sft=null model.adapter={self.adapter('sft')} harness.experience_file={self.experience('sft')}"
            )
            # The adapter needs the prompts that it learned on, and any harness setting can turn the harness on.
            ways += " harness.mode=off" * (old.get("harness.mode") == "off")
            ways += "".join(f" {key}=true" for key in ("agent.ollama_form", "env.legacy_prompts") if old.get(key))
        return ways

    def _forget_results(self) -> None:
        """More training is to come, so scores and builds are made again."""
        remove(self.new_scores)
        with self.editing_summary() as summary:
            summary.eval, summary.export, summary.comparison = {}, None, None

    def _add_seconds(self, stage: str, seconds: float) -> None:
        with self.editing_summary() as summary:
            summary.seconds[stage] = round(summary.seconds.get(stage, 0) + seconds, 1)
