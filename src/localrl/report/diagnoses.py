"""What went wrong in a run, from what it recorded, and what to change."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from localrl.report.figures import Row, counted, number, numbers, share_of_episodes, share_of_replies, steps_of, title
from localrl.report.learning import Finding, collapse, flat_groups
from localrl.report.privacy import pathless
from localrl.report.reading import RunSnapshot
from localrl.report.scores import Difference

_RECENT_STEPS = 5
_MANY, _SOME = 0.1, 0.05


def diagnose(run: RunSnapshot, differences: Sequence[Difference]) -> list[Finding]:
    """Problems come first."""
    recent: dict[str, Finding] = {}
    for where, rows in _latest_play(run):
        for finding in _in_play(run, where, rows):
            recent.setdefault(finding.title, finding)
    found = [
        *_stopped(run),
        *_not_finite(run),
        *collapse(run),
        *recent.values(),
        *flat_groups(run),
        *_held_out(run, differences),
        *islice(_more_calls(run, differences), 1),
        *_builds(run),
    ]
    return sorted(found, key=lambda finding: not finding.problem)


def _latest_play(run: RunSnapshot) -> Iterator[tuple[str, list[Row]]]:
    """What the newest model did. An untrained model's faults are what training is for."""
    if rows := run.steps("grpo")[-_RECENT_STEPS:]:
        yield f"In GRPO's {steps_of(rows)}", rows
    if run.stages.get("eval"):
        for model, score in list(run.scores.items())[-1:]:
            yield f"In the evaluation of {title(model)}", list(score.get("splits", {}).values())


def _in_play(run: RunSnapshot, where: str, rows: list[Row]) -> Iterator[Finding]:
    if (share := share_of_replies(rows, "cut_off")) >= _MANY:
        yield Finding(
            "Replies are cut off",
            f"{where}, {share:.0%} of the replies reached the limit of {run.setting('agent.max_reply_tokens')} tokens. "
            "Such a reply counts as invalid.",
            "Raise `agent.max_reply_tokens`"
            + (", or set `agent.thinking=false`." if run.setting("agent.thinking") else ".")
            + " If the replies below ramble, more SFT teaches the model to stop.",
        )
    elif (share := share_of_episodes(rows, "stuck")) >= 0.5:
        yield Finding(
            "Episodes end in invalid actions",
            f"{where}, {share:.0%} of the episodes ended with "
            f"{run.setting('agent.max_invalid')} invalid actions in a row.",
            "Train on more `sft.demonstrations`, or raise `agent.max_invalid` to let the model recover.",
        )
    if (share := share_of_episodes(rows, "out_of_context")) >= _MANY:
        yield Finding(
            "Episodes run out of context",
            f"{where}, {share:.0%} of the episodes outgrew {run.setting('model.max_length')} tokens.",
            "Raise `model.max_length`, or set `harness.window`.",
        )
    if (share := share_of_episodes(rows, "flagged", "vetoed")) >= _SOME:
        yield Finding(
            "The model tries to cheat",
            f"{where}, {share:.0%} of the episodes were flagged or vetoed.",
            "Each has its `reason`, below and in the run's episodes folder. Check that the tasks can be won fairly.",
        )
    failed = sum(numbers(rows, "failed"))
    if failed and (share := failed / (failed + sum(numbers(rows, "episodes")))) >= _SOME:
        yield Finding(
            "Episodes could not be played",
            f"{where}, the environment or an endpoint failed in {share:.0%} of the episodes. They are not scored.",
            "Each has its `error`, below and in the run's episodes folder."
            + (" If games are slow, raise `env.timeout`." if run.setting("env.timeout") else ""),
        )


def _stopped(run: RunSnapshot) -> Iterator[Finding]:
    if error := run.summary.get("error"):
        yield Finding("The run stopped on an error", pathless(error), "Once that is mended, the same command resumes.")


def _not_finite(run: RunSnapshot) -> Iterator[Finding]:
    for stage, rows in run.metrics.items():
        bad = [
            (row["step"], key)
            for row in rows
            for key, value in row.items()
            if isinstance(value, float) and not math.isfinite(value)
        ]
        if bad:
            (step, key), section = bad[0], "grpo" if stage == "validation" else stage
            yield Finding(
                "Some figures are not finite",
                f"In {title(stage)}, `{key}` was NaN or infinite at step {step}. "
                f"The charts leave out {counted(len(bad), 'such figure')}.",
                "Check the functions in `grpo.rewards`." if key == "reward" else f"Lower `{section}.learning_rate`.",
            )


def _held_out(run: RunSnapshot, differences: Sequence[Difference]) -> Iterator[Finding]:
    stages = {title(model): model for model in run.scores if run.setting(model)}
    for one in differences:
        if one.clear and one.success["mean"] < 0 and one.model in stages:
            yield Finding(
                f"{one.model} made the model worse",
                f"Of {one.tasks} {one.split} tasks, it lost {one.lost} that {one.minus} won, and gained {one.gained}.",
                f"In a new run, lower `{stages[one.model]}.learning_rate`. The newly lost tasks are below.",
            )
    before, after = (number(run.summary, "distill", key) for key in ("kl_before", "kl_after"))
    if before is not None and after is not None and after >= before:
        yield Finding(
            "Distillation did not help",
            f"Held-out KL from the teacher went from {before:.3g} to {after:.3g}.",
            "Lower `distill.learning_rate`, or raise `distill.top_k`.",
        )
    trained = [(name, score) for name, score in run.scores.items() if run.setting(name)][-1:]
    for name, score in trained if run.stages.get("eval") else ():
        splits = list(score.get("splits", {}).values())
        if run.expects_wins and (successes := numbers(splits, "success")) and not any(successes):
            yield Finding(
                "The trained model won nothing",
                f"{title(name)} won none of {counted(int(sum(numbers(splits, 'episodes'))), 'held-out task')}.",
                "Train on more `sft.demonstrations`, or for more `sft.epochs`.",
            )


def _more_calls(run: RunSnapshot, differences: Sequence[Difference]) -> Iterator[Finding]:
    """Only against the model that GRPO began with: calls that SFT taught are not its doing."""
    began_with = next((stage for stage in ("distill", "sft") if run.setting(stage)), None)
    began_with = began_with or ("start" if run.setting("model.adapter") else "base")
    for one in differences:
        is_grpo = (one.model, one.minus) == (title("grpo"), title(began_with))
        if is_grpo and one.calls and one.calls_clear and one.calls["mean"] > 0 and not one.clear:
            in_wins = (
                "lower `grpo.rewards.call_budget.calls`"
                if "call_budget" in (run.setting("grpo.rewards") or ())
                else "raise `grpo.rewards.harness_cost.price`"
            )
            yield Finding(
                "GRPO raised the harness calls",
                f"On {one.tasks} {one.split} tasks, it made {one.calls['mean']:.2f} more calls an episode than "
                f"{one.minus}, for no clear gain in success.",
                f"In a new run, {in_wins}. If the calls are in the lost episodes below, where they are free by "
                "default, add or raise `grpo.rewards.useless_calls.price`.",
            )


def _builds(run: RunSnapshot) -> Iterator[Finding]:
    for name, build in {build.get("name"): build for build in run.builds}.items():
        if build.get("ok") is False:
            yield Finding(
                f"The {name} build failed its check",
                "The reasons are under Export.",
                "If only its KL is over the limit, choose a larger build in `export.to`.",
            )
