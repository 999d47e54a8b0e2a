"""The GRPO loop: play groups, score them, weigh their calls, update the adapter, consolidate experience.

It departs from the original in three ways. Advantages are not divided by the group's standard deviation, the loss
is a mean over the batch's tokens and not over each episode's, and the upper clip is wider than the lower.
Beside that loss, wins are imitated without their needless calls.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from localrl import console
from localrl.errors import RunError
from localrl.evaluation.scores import behaviour
from localrl.files import read_json, write_json
from localrl.harness.experience import Experience
from localrl.models.policy import Weights
from localrl.recipe.evaluation import EvalSettings
from localrl.recipe.grpo import GrpoSettings
from localrl.records import Episode, Group, derive_seed
from localrl.rewards.combined import Rewards
from localrl.rewards.judge import Judge
from localrl.rollout.search.scaffolding import ProposalRunner
from localrl.runs.checkpoints import GRPO_STATE, Checkpoints
from localrl.runs.folder import RunFolder
from localrl.runs.logs import MetricsLog, read_episodes, write_episodes
from localrl.train.actor import Actor
from localrl.train.grpo.counterfactual import Counterfactual
from localrl.train.grpo.distributed import ProcessGroup
from localrl.train.grpo.hindsight import Hindsight
from localrl.train.grpo.imitation import Imitation
from localrl.train.grpo.monitors import StallWatch, TimeLimit, require_agreement
from localrl.train.grpo.rollouts import Rollouts
from localrl.train.grpo.scaffolds import ScaffoldStep
from localrl.train.grpo.update import Updater
from localrl.train.loop import CheckpointLoop, CheckpointSchedule
from localrl.train.validation import Validator, clearly_better, describe, ranking

FORMAT = 1
_CHECK_SERVER_EVERY = 5
"""If every token is off-policy, no step measures the sampler gap. So the server is checked this often instead."""
_EPISODES_PER_VALIDATED_TASK, _MOST_VALIDATIONS = 4, 10


class GrpoTrainer:
    """Trains the policy's adapter with GRPO, and keeps the step that validates best. `step` is one whole step."""

    def __init__(
        self,
        actor: Actor,
        settings: GrpoSettings,
        rewards: Rewards,
        experience: Experience,
        evaluation: EvalSettings | None = None,
        judge: Judge | None = None,
        processes: ProcessGroup | None = None,
    ) -> None:
        """Validation decodes as `evaluation` will."""
        self.experience = experience
        self._actor, self._policy, self._engine = actor, actor.policy, actor.engine
        self._settings, self._rewards, self._judge = settings, rewards, judge
        self._updater = Updater(actor.policy, settings, processes)
        self._rollouts = Rollouts(actor, settings)
        counterfactual = Counterfactual(actor.chat, actor.engine.spec, actor.policy.settings.max_length)
        self._hindsight = Hindsight(actor.policy, counterfactual)
        self._imitation = Imitation(counterfactual, rewards, settings.imitation)
        self._proposals: list[Episode] = []
        self._validator = Validator(actor.engine.spec.env, evaluation, actor.seed)

    def train(self, folder: RunFolder, check_server: Callable[[], None]) -> None:
        """Continues from the newest whole checkpoint, and leaves the adapter and the experience in the run folder."""
        settings = self._settings
        loop = CheckpointLoop(folder, "grpo", self._updater.optimizer, self._save_state, self._load_state)
        folder.forget_episodes_after(loop.step)
        log, validation = loop.log, folder.log("validation", loop.step or -1)
        clock = TimeLimit(settings, loop.step, sum(sum(row["seconds"].values()) for row in log.rows + validation.rows))
        start, stalls = (self._policy.weights(), self.experience), StallWatch()
        self._validate(validation, 0)
        if loop.step:
            loop.load(loop.step)
        if self._validates_at(loop.step):
            self._validate(validation, loop.step)

        def train_step(step: int) -> str:
            episodes, metrics = self.step(step)
            if step == 1:
                _require_a_grade(episodes)
            write_episodes(folder.episodes / f"grpo-{step:06d}.jsonl", episodes)
            if self._proposals:
                write_episodes(folder.episodes / f"scaffolds-{step:06d}.jsonl", self._proposals)
            log.append(step, metrics)
            self._require_agreement(log)
            if settings.server and "sampler_gap" not in metrics and step % _CHECK_SERVER_EVERY == 0:
                check_server()
            stalls.see(metrics)
            return _status(metrics)

        schedule = CheckpointSchedule(self._policy, settings.checkpoint_every, usual=1)

        def saves_at(step: int) -> bool:
            return schedule.is_due(step, needed=self._validates_at(step))

        def after_step(step: int) -> None:
            if self._validates_at(step):
                self._validate(validation, step)
            _prune(loop.checkpoints, validation)
            clock.estimate(step)

        with closing(self):
            loop.run("GRPO", settings.steps, train_step, saves_at, after_step, clock.allows_another)
        self._finish(folder, loop, validation, start)

    def close(self) -> None:
        """Ends the rollouts that are being played ahead."""
        self._rollouts.close()

    def step(self, step: int) -> tuple[list[Episode], dict[str, Any]]:
        """All its randomness comes from the seed and the step's number, which is what makes resuming exact."""
        settings, started = self._settings, time.monotonic()
        runners, size = self._rollouts.take(step, self.experience), settings.rollouts_per_task
        episodes = [one.episode for runner in runners for one in runner.followers or [runner]]
        # All of a task's rollouts are ranked together, so that no scaffold gains by giving up early.
        by_task = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        groups = self._rewards.score(by_task, step, self._judge)
        played, metrics = time.monotonic(), self._describe(episodes)
        if settings.scaffolding:
            proposing = [runner for runner in runners if isinstance(runner, ProposalRunner)]
            scaffolds = ScaffoldStep(proposing, settings.scaffolding)
            groups, self.experience = scaffolds.groups(), scaffolds.keep(self.experience)
            metrics["scaffolds"], self._proposals = scaffolds.metrics(step), scaffolds.proposals
        metrics |= self._learn(groups, step)
        self.experience = self._engine.learn(self.experience, episodes)
        metrics |= {"consolidator": self._engine.consolidator.last} if self._engine.consolidator else {}
        seconds = {"rollout": round(played - started, 2), "update": round(time.monotonic() - played, 2)}
        return episodes, metrics | {"experience_entries": len(self.experience.entries), "seconds": seconds}

    def _learn(self, groups: list[Group], step: int) -> dict[str, float]:
        settings, metrics = self._settings, {}
        if settings.scaffolding:  # The scaffolds choose the calls, and imitation would drown what the proposals earn.
            return self._updater.update(groups, step)
        if settings.hindsight and (wins := [episode for group in groups for episode in group if episode.won]):
            self._hindsight.review((episode, self._rewards.prices(episode)) for episode in wins)
            metrics["needless_calls"] = fmean(sum(turn.needless for turn in episode.turns) for episode in wins)
        seed = derive_seed(self._actor.seed, "replay", step)
        imitated = self._imitation.examples(groups, step, seed) if settings.imitation else []
        return metrics | self._updater.update(groups, step, imitated)

    def _validates_at(self, step: int) -> bool:
        """By default, validation is rare enough to cost little beside training."""
        settings, every = self._settings, self._settings.validate_every
        if every is None:
            episodes = _EPISODES_PER_VALIDATED_TASK * len(self._validator.tasks)
            every = math.ceil(episodes / (settings.tasks_per_step * settings.rollouts_per_task))
            every = max(every, math.ceil(settings.steps / _MOST_VALIDATIONS))
        return every > 0 and step % every == 0

    def _validate(self, validation: MetricsLog, step: int) -> None:
        if self._settings.validate_every != 0 and all(row["step"] != step for row in validation.rows):
            validation.append(step, figures := self._validator.score(self._actor, self.experience, self._settings))
            console.say(f"Validation at step {step}: {describe(figures)}.")

    def _require_agreement(self, log: MetricsLog) -> None:
        if "sampler_gap" in log.rows[-1]:
            gaps = [row["sampler_gap"] for row in log.rows if "sampler_gap" in row]
            rounding = self._policy.rounding / min(self._settings.temperature, 1)
            require_agreement(gaps, rounding, self._settings.max_sampler_gap)

    def _finish(
        self, folder: RunFolder, loop: CheckpointLoop, validation: MetricsLog, start: tuple[Weights, Experience]
    ) -> None:
        settings, checkpoints, step = self._settings, loop.checkpoints, loop.step
        if step not in checkpoints.steps():
            loop.save()
        self._validate(validation, step)
        _prune(checkpoints, validation)
        kept = _step_to_keep(checkpoints, validation, step)
        if step < settings.steps:
            console.say(f"grpo.max_hours ended GRPO at step {step} of {settings.steps}. Raise it to go on from there.")
        if kept == 0:
            weights, self.experience = start
            self._policy.set_weights(weights)
        elif kept != step:
            loop.load(kept)
        if step in (rows := {row["step"]: row for row in validation.rows}):
            self._announce(folder, rows[kept], rows[step])
        with folder.editing_summary() as summary:
            summary.grpo = {"steps": step, "kept_step": kept}
        loop.publish(self.experience, self._actor.chat)
        folder.tidy_checkpoints()

    def _announce(self, folder: RunFolder, kept: dict[str, Any], last: dict[str, Any]) -> None:
        evidence = self._validator.evidence + (", judged by reward as none was won" if "reward" in kept else "")
        folder.record_validation("grpo", evidence, describe(kept), describe(last), undone=not kept["step"])
        if kept["step"]:
            console.say(f"Keeping step {kept['step']}: {describe(kept)}, on {evidence}.")

    def _describe(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        scored = [episode for episode in episodes if not episode.failed]
        failures = [episode.error for episode in episodes if episode.failed]
        if failures:
            console.warn(f"{len(failures)} episodes could not be played and are left out. The first: {failures[0]}")
        if cheats := [episode for episode in scored if episode.ending in ("flagged", "vetoed")]:
            console.warn(f"{len(cheats)} episodes were flagged or vetoed. In {cheats[0].task.id}: {cheats[0].reason}")
        if not scored:
            return {"episodes": 0, "failed": len(failures)}
        terms = dict.fromkeys(name for episode in scored for name in episode.rewards)
        return behaviour(scored) | {
            "failed": len(failures),
            "reward": fmean(episode.reward for episode in scored),
            "rewards": {name: fmean(episode.rewards.get(name, 0) for episode in scored) for name in terms},
            "reward_state": {name: dict(state) for name, state in self._rewards.state.items() if state},
        }

    def _save_state(self, path: Path) -> None:
        self.experience.save(path / "experience.json")
        write_episodes(path / "replay.jsonl", self._imitation.replay_buffer)
        write_json(path / GRPO_STATE, FORMAT, {"rewards": self._rewards.state})

    def _load_state(self, path: Path) -> None:
        """A checkpoint that was made from a finished adapter has no wins to replay."""
        self._rewards.state |= read_json(path / GRPO_STATE, FORMAT)["rewards"]
        if (replay := path / "replay.jsonl").is_file():
            self._imitation.replay_buffer = read_episodes(replay)
        self.experience = Experience.load(path / "experience.json")


def _require_a_grade(episodes: Sequence[Episode]) -> None:
    """Only GRPO stops for this. In evaluation, an untrained base may crash a sound grader with every reply."""
    if all(episode.broke_grader for episode in episodes):
        raise RunError(
            f"The {episodes[0].what_broke} crashed on all {len(episodes)} episodes of GRPO's first step. "
            f"In task {episodes[0].task.id}: {episodes[0].reason}\n"
            "Mend it. If such replies are simply wrong, have it return 0 for them."
        )


def _prune(checkpoints: Checkpoints, validation: MetricsLog) -> None:
    """Keeps the best step up to the fallback checkpoint. The newest is kept anyway, but could prove damaged."""
    fallback = checkpoints.fallback()
    settled = [step for step in checkpoints.steps() if step <= fallback]
    checkpoints.prune(next(iter(ranking(validation.rows, settled)), None))


def _step_to_keep(checkpoints: Checkpoints, validation: MetricsLog, last: int) -> int:
    """The last, unless the best checkpoint is clearly better, or the start is clearly better than that."""
    rows, kept = {row["step"]: row for row in validation.rows}, last
    if last not in rows:
        return last
    for step in ranking(validation.rows, checkpoints.steps()):
        if step == last or not clearly_better(rows[step], rows[last]):
            break
        if (problem := checkpoints.damage(step)) is None:
            kept = step
            break
        console.warn(f"{checkpoints.path(step)} validated best, but is damaged: {problem}.")
    return 0 if clearly_better(rows[0], rows[kept]) else kept


def _status(metrics: dict[str, Any]) -> str:
    if not metrics["episodes"]:
        return "no episodes"
    form = "success {success:.0%}, reward {reward:.2f}, calls {all_calls:.1f}, flat {flat_groups:.0%}"
    return form.format(**metrics, all_calls=metrics["harness_calls"] + metrics["tool_calls"])
