"""What the summary lacks: paired differences, success by kind of task, and wasted calls."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from localrl.evaluation.intervals import is_clear, stored_difference, success_interval
from localrl.report.episodes import Results, TaskResult
from localrl.report.figures import Row, title
from localrl.report.waste import Waste, total

MOST_KINDS = 12
WasteCounts = dict[str, dict[str, Waste]]
"""By split and model. It lacks a model whose episodes are gone."""


@dataclass(frozen=True)
class Difference:
    """A paired difference of two models' scores. Each estimate has a `mean` and an `interval`."""

    split: str
    model: str
    minus: str
    tasks: int
    success: Row
    calls: Row | None
    clear: bool
    gained: int
    lost: int
    calls_clear: bool = False
    tool_calls: Row | None = None
    """None where neither model called a tool."""
    tool_calls_clear: bool = False


def differences(results: Results) -> list[Difference]:
    """Of each model from the one before it."""
    found = (
        _difference(split, title(after), title(before), zip(models[after], models[before], strict=False))
        for split, models in results.items()
        for before, after in pairwise(models)
    )
    return list(filter(None, found))


def between(name: str, results: Results, other_name: str, other: Results) -> list[Difference]:
    """Of two runs' last models, on the tasks that both played."""
    found = []
    for split in filter(other.__contains__, results):
        ours, theirs = ({one.task: one for one in [*run[split].values()][-1] if one.task} for run in (results, other))
        found.append(_difference(split, name, other_name, ((ours[t], theirs[t]) for t in ours if t in theirs)))
    return list(filter(None, found))


def by_kind(models: dict[str, list[TaskResult]]) -> dict[str, dict[str, Row]]:
    """For the commonest kinds of a split, each model's `tasks`, `success` and `interval`."""
    counts = Counter(one.kind for one in [*models.values()][-1])
    kinds = sorted(kind for kind, _ in counts.most_common(MOST_KINDS)) if len(counts) > 1 else []
    return {
        kind: {model: _rate([one for one in played if one.kind == kind]) for model, played in models.items()}
        for kind in kinds
    }


def waste_counts(results: Results) -> WasteCounts:
    return {
        split: {model: waste for model, played in models.items() if (waste := total(one.waste for one in played))}
        for split, models in results.items()
    }


def _rate(results: Sequence[TaskResult]) -> Row:
    if not (wins := [one.won for one in results if one.won is not None]):
        return {}
    return {"tasks": len(wins), "success": sum(wins) / len(wins), "interval": success_interval(sum(wins), len(wins))}


def _difference(
    split: str, model: str, minus: str, pairs: Iterable[tuple[TaskResult, TaskResult]]
) -> Difference | None:
    both = [(a, b) for a, b in pairs if a.won is not None and b.won is not None]
    if len(both) < 2:
        return None
    wins = [(float(bool(a.won)), float(bool(b.won))) for a, b in both]
    calls = [(a.calls, b.calls) for a, b in both if a.calls is not None and b.calls is not None]
    tools = [(a.tool_calls, b.tool_calls) for a, b in both if a.tool_calls is not None and b.tool_calls is not None]
    has_tools = len(tools) == len(both) and any(map(any, tools))
    success = _estimate(wins)
    success["interval"] = [max(-1, min(end, 1)) for end in success["interval"]]
    return Difference(
        split,
        model,
        minus,
        tasks=len(both),
        success=success,
        calls=_estimate(calls) if len(calls) == len(both) else None,
        clear=is_clear(*zip(*wins, strict=True)),
        gained=wins.count((1, 0)),
        lost=wins.count((0, 1)),
        calls_clear=len(calls) == len(both) and is_clear(*zip(*calls, strict=True)),
        tool_calls=_estimate(tools) if has_tools else None,
        tool_calls_clear=has_tools and is_clear(*zip(*tools, strict=True)),
    )


def _estimate(pairs: Sequence[tuple[float, float]]) -> Row:
    return stored_difference(*zip(*pairs, strict=True))
