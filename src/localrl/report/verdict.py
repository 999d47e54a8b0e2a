"""The run's result in a few plain sentences, about the last model that was scored."""

from collections.abc import Iterator, Mapping, Sequence

from localrl.recipe.stages import undoing
from localrl.report.figures import (
    Row,
    at,
    counted,
    figure,
    listed,
    number,
    numbers,
    percent,
    share_of_episodes,
    share_of_replies,
    title,
)
from localrl.report.reading import RunSnapshot
from localrl.report.scores import Difference, WasteCounts
from localrl.report.waste import Waste, total

_MUCH_LOWER = 0.2
_NEAR_ZERO, _MOST = 0.05, 0.5


def verdict(run: RunSnapshot, differences: Sequence[Difference], waste: WasteCounts) -> list[str]:
    """Short paragraphs. Settings are between backticks."""
    if not run.scores:
        return []
    *earlier, model = run.scores
    before, splits = earlier[-1] if earlier else None, _splits(run, model)
    paired = {one.split: one for one in differences if one.model == title(model)}
    can_win = run.expects_wins or any(any(numbers(_splits(run, name).values(), "success")) for name in run.scores)
    success = [*_success(run, model, before, paired), *_unseen_gap(splits)]
    paragraphs = [
        [undoing(stage, outcome) for stage, outcome in run.summary.get("validation", {}).items() if outcome["undone"]],
        success if can_win else ["No task was won, and the recipe does not reward winning, so success says nothing."],
        list(_grades(run, model, before)),
        [*_calls(run, model, before, paired), *_wasted({split: waste[split].get(model) for split in splits})],
        list(_tool_calls(run, model, before, paired)),
        *(list(_bad_replies(run, name)) for name in run.scores if can_win),
    ]
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def _success(run: RunSnapshot, model: str, before: str | None, paired: Mapping[str, Difference]) -> Iterator[str]:
    for place, (split, score) in enumerate(_splits(run, model).items()):
        tasks = counted(int(number(score, "episodes") or 0), f"{split} task")
        sentence = f"{'It' if place else title(model)} wins {percent(score.get('success'))} of {tasks}"
        if before and (theirs := _splits(run, before).get(split)):
            sentence += f", against {percent(theirs.get('success'))} for {title(before)}: {_clarity(paired.get(split))}"
        yield f"{sentence}."
        if failed := int(number(score, "failed") or 0):
            yield f"That leaves out {counted(failed, 'task')} that could not be played."


def _clarity(difference: Difference | None) -> str:
    if difference is None:
        return "too few tasks to compare"
    if not difference.clear:
        return "no clear difference"
    return "clearly better" if difference.success["mean"] > 0 else "clearly worse"


def _unseen_gap(splits: Mapping[str, Row]) -> Iterator[str]:
    seen, unseen = (number(splits, split, "success") for split in ("seen", "unseen"))
    if seen is None or unseen is None or round(seen - unseen, 9) < _MUCH_LOWER:
        return
    (low, _), (_, high) = (splits[split].get("interval") or (0, 1) for split in ("seen", "unseen"))
    doubt = "" if high < low else ", though with so few tasks that may be chance"
    yield f"It does much worse on unseen tasks, by {100 * (seen - unseen):.0f} points{doubt}."


def _grades(run: RunSnapshot, model: str, before: str | None) -> Iterator[str]:
    """Where the environment grades an episode."""
    for split, score in _splits(run, model).items():
        if (grade := number(score, "score")) is not None and grade != score.get("success"):
            theirs = number(_splits(run, before), split, "score") if before else None
            against = f", against {figure(theirs, '.3g')} for {title(before)}" if before and theirs is not None else ""
            yield f"Its mean score on {split} tasks is {figure(grade, '.3g')}{against}."


def _calls(run: RunSnapshot, model: str, before: str | None, paired: Mapping[str, Difference]) -> Iterator[str]:
    unit = " harness calls an episode"
    for split, score in _splits(run, model).items():
        calls, needed = number(score, "harness_calls"), number(score, "needed_calls")
        theirs = number(_splits(run, before), split, "harness_calls") if before else None
        if calls is None or not (calls or needed or theirs):
            continue
        sentence = f"On {split} tasks it makes {calls:.2f}{unit}"
        if needed is not None:
            sentence += f", where {needed:.2f} are needed"
        if before and theirs is not None:
            one = paired.get(split)
            clear = one and one.calls and one.calls_clear and ("fewer" if one.calls["mean"] < 0 else "more")
            sentence += f": clearly {clear} than" if clear else ": not clearly different from"
            sentence += f" {title(before)}'s {theirs:.2f}"
        yield f"{sentence}."
        unit = ""


def _tool_calls(run: RunSnapshot, model: str, before: str | None, paired: Mapping[str, Difference]) -> Iterator[str]:
    for split, score in _splits(run, model).items():
        calls = number(score, "tool_calls")
        theirs = number(_splits(run, before), split, "tool_calls") if before else None
        if calls is None or not (calls or theirs):
            continue
        sentence = f"On {split} tasks it makes {calls:.2f} tool calls an episode"
        if before and theirs is not None:
            is_clear = split in paired and paired[split].tool_calls_clear
            clear = f"clearly {'fewer' if calls < theirs else 'more'} than"
            sentence += f": {clear if is_clear else 'not clearly different from'} {title(before)}'s {theirs:.2f}"
        yield f"{sentence}."


def _wasted(splits: Mapping[str, Waste | None]) -> Iterator[str]:
    """With no other model's count beside it, since hindsight has measured this one alone."""
    if not (whole := total(splits.values())) or not whole.calls:
        return
    if whole.wasted:
        parts = [
            f"{one.wasted:,} of {one.calls:,} on {split} tasks" for split, one in splits.items() if one and one.calls
        ]
        yield f"Wasted calls: {listed(parts)}."
    else:
        yield "No call was found to be wasted."
    if not whole.measured and whole.wasted < whole.calls:
        yield (
            "None was measured in hindsight, so there may be more."
            if whole.wasted
            else "None was measured in hindsight."
        )


def _bad_replies(run: RunSnapshot, model: str) -> Iterator[str]:
    """Why a model won next to nothing, if it hardly got to play. A cut-off reply is also an invalid one."""
    rows = list(_splits(run, model).values())
    invalid, cut_off = (share_of_replies(rows, key) for key in ("invalid", "cut_off"))
    success = share_of_episodes(rows, "won")
    if success > _NEAR_ZERO or max(invalid, share_of_episodes(rows, "stuck")) < _MOST:
        return
    start = f"{title(model)}'s {percent(success)} comes from"
    if cut_off > invalid / 2:
        limit = f"{run.setting('agent.max_reply_tokens')} tokens (`agent.max_reply_tokens`)"
        yield f"{start} cut-off replies: {cut_off:.0%} of them reached the limit of {limit}."
    else:
        yield f"{start} invalid replies: {invalid:.0%} of them were not a valid action."


def _splits(run: RunSnapshot, model: str) -> dict[str, Row]:
    return at(run.scores, model, "splits") or {}
