"""Diagnoses of how GRPO went: flat groups, and a collapse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import sqrt

from localrl.report.figures import Row, mean, number, numbers, share_of_episodes, share_of_replies, steps_of
from localrl.report.reading import RunSnapshot

_FLAT, _PATIENCE = 0.8, 5
_MASTERED, _HOPELESS = 0.9, 0.05
_DEVIATIONS = 3.6
"""High, because every step is tried as the start of the fall."""
_FEWEST_AFTER, _USUAL_BEFORE = 2, 10
_LEAST_FALL, _LEAST_SHARE = 0.1, 0.3


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong in a run, with its evidence and what to change."""

    title: str
    evidence: str
    advice: str
    """In both texts, settings and commands are between backticks."""
    problem: bool = True
    """Otherwise it only explains something that may look like one."""


def flat_groups(run: RunSnapshot) -> Iterator[Finding]:
    """About the flat stretch that the run ends in. One that it got out of needs no advice."""
    rows = [row for row in run.steps("grpo") if row.get("episodes") and number(row, "flat_groups") is not None]
    latest_first = numbers(rows[::-1], "flat_groups")
    means = [total / count for count, total in enumerate(accumulate(latest_first), 1)]
    length = max((i + 1 for i, share in enumerate(latest_first) if min(share, means[i]) >= _FLAT), default=0)
    whole = length == len(rows) and run.stages.get("grpo")
    if not length or (length < _PATIENCE and not whole) or means[min(length, _PATIENCE) - 1] < _FLAT - 0.1:
        return
    stretch = rows[-length:]
    success = mean(stretch, "success")
    evidence = (
        f"In {steps_of(stretch)}, {means[length - 1]:.0%} of the groups gave all their rollouts the same reward. "
        f"GRPO learns nothing from such a group. {success:.0%} of those episodes were won"
    )
    if success < _MASTERED:
        yield Finding("Flat groups left GRPO little to learn from", f"{evidence}.", _why_flat(run, stretch))
        return
    evidence += f", with {mean(stretch, 'harness_calls'):.1f} harness calls each."
    if length < len(rows):
        advice = "These tasks are mastered, so more `grpo.steps` would add little."
        yield Finding("Training has levelled off", evidence, advice, problem=False)
    else:
        advice = "The model already won them in one way. Use harder tasks, or raise `grpo.temperature` to try others."
        yield Finding("Flat groups from the start", evidence, advice)


def collapse(run: RunSnapshot) -> Iterator[Finding]:
    """It goes by success, or by reward where nothing is ever won and nothing pays for winning."""
    by_success = _pays_for_wins(run) or any(numbers(run.steps("grpo"), "success"))
    key, form = ("success", ".0%") if by_success else ("reward", ".3g")
    rows = [row for row in run.steps("grpo") if number(row, key) is not None]
    rates, tasks = numbers(rows, key), int(run.setting("grpo.tasks_per_step") or 1)
    if rates and not by_success:
        low, high = min(rates), max(rates)
        rates, tasks = [(rate - low) / (high - low or 1) for rate in rates], 1
    if not (fall := find_fall(rates, tasks)):
        return
    before, after = rows[fall[0]], rows[fall[1]]
    evidence = (
        f"{key.capitalize()} fell from {mean(before, key):{form}} in {steps_of(before)} "
        f"to {mean(after, key):{form}} in {steps_of(after)}."
    )
    advice = [f"In a new run, lower `grpo.learning_rate` from {run.setting('grpo.learning_rate')}, or raise `grpo.kl`."]
    calls = mean(before, "harness_calls"), mean(after, "harness_calls")
    invalid = share_of_replies(before, "invalid"), share_of_replies(after, "invalid")
    if invalid[1] > invalid[0] + 0.2:
        evidence += " Invalid replies rose from {:.0%} to {:.0%}.".format(*invalid)
    elif calls[1] < calls[0] / 2 and (price := _price(run)):
        evidence += " Harness calls fell with it, from {:.1f} to {:.1f} an episode.".format(*calls)
        advice.append(f"The model may have given up calls that it needs: {price}.")
    if (kept := number(run.summary, "grpo", "kept_step")) and kept < after[0]["step"]:
        evidence += f" The adapter that was kept is from step {kept:.0f}, before the fall."
    elif not run.setting("grpo.validate_every"):
        advice.append("With `grpo.validate_every` and `env.validation_tasks`, the best step is kept, and not the last.")
    yield Finding("Training collapsed", evidence, " ".join(advice))


def find_fall(rates: Sequence[float], tasks: int) -> tuple[slice, slice] | None:
    """The steps before and after a fall that is too large to be chance.

    `rates` lie between 0 and 1, each from `tasks` tasks. A task's rollouts count as one, since they are alike.
    The fall must last to the end. One that the run has recovered from needs no advice.
    """
    sums, count = [0.0, *accumulate(rates)], len(rates)
    found: list[tuple[float, int, int]] = []
    for split in range(1, count - _FEWEST_AFTER + 1):
        for length in (_USUAL_BEFORE, max(count - split, _USUAL_BEFORE)):
            start = max(split - length, 0)
            before, after = (sums[split] - sums[start]) / (split - start), (sums[-1] - sums[split]) / (count - split)
            latest = (sums[-1] - sums[-1 - _FEWEST_AFTER]) / _FEWEST_AFTER
            if before - after >= max(_LEAST_FALL, _LEAST_SHARE * before) and latest < (before + after) / 2:
                pooled = (sums[-1] - sums[start]) / (count - start)
                error = sqrt(pooled * (1 - pooled) * (1 / (split - start) + 1 / (count - split)) / tasks)
                found.append(((before - after) / error, start, split))
    deviations, start, split = max(found, default=(0, 0, 0))
    return (slice(start, split), slice(split, count)) if deviations >= _DEVIATIONS else None


def _why_flat(run: RunSnapshot, rows: list[Row]) -> str:
    if share_of_episodes(rows, "flagged", "vetoed") > 0.5:
        return "Most were flagged or vetoed. The episodes below give the reasons."
    if share_of_replies(rows, "cut_off") > 0.5:
        return "Most replies were cut off. Raise `agent.max_reply_tokens`."
    if share_of_episodes(rows, "out_of_context") > 0.5:
        return "Most ran out of context. Raise `model.max_length`, or set `harness.window`."
    if not _pays_for_wins(run):
        return "Check that `grpo.rewards` tells a better reply from a worse one, or raise `grpo.temperature`."
    if mean(rows, "success") > _HOPELESS:
        return "Most tasks are always won or always lost. Raise `grpo.temperature` or `grpo.group_size`."
    if run.has_own_grader and share_of_episodes(rows, "lost") > 0.5:
        return (
            "Read the lost episodes below, which show the answer that was expected or the grader's error. "
            "If the replies are wrong indeed, train with SFT first: the model must win sometimes before GRPO can help."
        )
    more = ", or raise `env.max_steps`" if share_of_episodes(rows, "out_of_steps") > 0.5 else ""
    return f"The model must win sometimes before GRPO can help. Train on more `sft.demonstrations` first{more}."


def _pays_for_wins(run: RunSnapshot) -> bool:
    return "success" in (run.setting("grpo.rewards") or ())


def _price(run: RunSnapshot) -> str:
    rewards = run.setting("grpo.rewards") or ()
    if "call_budget" in rewards:
        return "raise `grpo.rewards.call_budget.calls`"
    return "lower `grpo.rewards.harness_cost.price`" if "harness_cost" in rewards else ""
