"""Diagnoses of how GRPO went: flat groups, and a collapse."""

from collections.abc import Iterator
from itertools import accumulate

from localrl.report.collapse import find_fall
from localrl.report.figures import Row, mean, number, numbers
from localrl.report.findings import Finding, share_of_episodes, share_of_replies, steps_of
from localrl.report.reading import Run

_FLAT, _PATIENCE = 0.8, 5
_MASTERED, _HOPELESS = 0.9, 0.05


def flat_groups(run: Run) -> Iterator[Finding]:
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


def collapse(run: Run) -> Iterator[Finding]:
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
    before, after = rows[fall.before], rows[fall.after]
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


def _why_flat(run: Run, rows: list[Row]) -> str:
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


def _pays_for_wins(run: Run) -> bool:
    return "success" in (run.setting("grpo.rewards") or ())


def _price(run: Run) -> str:
    rewards = run.setting("grpo.rewards") or ()
    if "call_budget" in rewards:
        return "raise `grpo.rewards.call_budget.calls`"
    return "lower `grpo.rewards.harness_cost.price`" if "harness_cost" in rewards else ""
