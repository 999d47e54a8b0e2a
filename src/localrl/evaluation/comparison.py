"""The figures of a grid of models and harnesses: each cell's, the paired differences, and where a ranking flips."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean
from typing import Any

from localrl.evaluation.intervals import is_clear, pass_at, rate_interval, stored_difference

Figures = dict[str, Any]
_COSTS = ("harness_calls", "tool_calls", "steps", "tokens", "verifier_calls", "unreadable")
_ROUNDING = 1e-12


@dataclass(frozen=True)
class EpisodeScore:
    """The success and the costs of one episode."""

    kind: str
    values: dict[str, int]
    """`success`, and each of the costs."""
    calls_by_name: Mapping[str, int] = field(default_factory=dict)


@dataclass
class Cell:
    """The scores of one model, under one harness, on one split."""

    model: str
    harness: str
    split: str
    folder: str
    runs: int
    results: dict[str, list[EpisodeScore]] = field(default_factory=dict)
    """By task, the runs that could be played."""
    failed: int = 0

    def means(self, name: str) -> dict[str, float]:
        return {task: fmean(run.values[name] for run in runs) for task, runs in self.results.items()}


def compare(cells: Sequence[Cell], ablated: Mapping[str, str]) -> Figures:
    """`ablated` has the harnesses that lack one of the first one's actions."""
    pairs = [(a, b) for a, b in combinations(cells, 2) if a.split == b.split]
    models = [_difference(b, a) for a, b in pairs if a.harness == b.harness]
    firsts = {(cell.model, cell.split): cell for cell in cells if cell.harness == cells[0].harness}
    named = [_difference(b, a) for a, b in pairs if firsts.get((b.model, b.split)) is a and b.harness not in ablated]
    return {
        "cells": [_figures(cell) for cell in cells],
        "differences": [*models, *named],
        "flips": list(_flips(models)),
        "ablation": [
            {"action": ablated[cell.harness]} | _difference(firsts[cell.model, cell.split], cell)
            for cell in cells
            if cell.harness in ablated
        ],
    }


def _figures(cell: Cell) -> Figures:
    by_kind: dict[str, list[list[EpisodeScore]]] = {}
    for runs in cell.results.values():
        by_kind.setdefault(runs[0].kind, []).append(runs)
    tasks, costs = list(cell.results.values()), {name: fmean(cell.means(name).values()) for name in _COSTS}
    tools = sorted({name for runs in tasks for run in runs for name in run.calls_by_name})
    return {
        **{name: getattr(cell, name) for name in ("model", "harness", "split", "folder", "runs", "failed")},
        "pass": {str(k): _pass(tasks, k) for k in range(1, max(map(len, tasks)) + 1)},
        **costs | {"tokens": costs["tokens"] or None},
        "calls_by_name": {
            name: fmean(fmean(run.calls_by_name.get(name, 0) for run in runs) for runs in tasks) for name in tools
        },
        "kinds": {kind: _pass(own, 1) for kind, own in sorted(by_kind.items())},
    }


def _pass(tasks: list[list[EpisodeScore]], k: int) -> Figures:
    """Over the tasks that have k runs."""
    enough = [runs for runs in tasks if len(runs) >= k]
    rates = [pass_at(k, sum(run.values["success"] for run in runs), len(runs)) for runs in enough]
    interval = rate_interval(rates, fmean(map(len, enough)) / k)
    return {"tasks": len(enough), "success": fmean(rates), "interval": list(interval)}


def _difference(cell: Cell, other: Cell) -> Figures:
    """The first minus the second, on the tasks that both could play. Under two tasks there is nothing to say."""
    shared = [task for task in cell.results if task in other.results]
    result: Figures = {"split": cell.split, "model": cell.model, "harness": cell.harness, "tasks": len(shared)}
    result |= {"minus": {"model": other.model, "harness": other.harness}, "clear": False}
    for name in ("success", "harness_calls", "tool_calls", "tokens"):
        first, second = ([means[task] for task in shared] for means in (cell.means(name), other.means(name)))
        if len(shared) < 2 or (name == "tokens" and not (any(first) and any(second))):
            result[name] = None
            continue
        result[name] = stored_difference(first, second)
        result["clear"] |= name == "success" and is_clear(first, second)
    return result


def _flips(differences: list[Figures]) -> Iterator[Figures]:
    """Two models, each of which is ahead under another harness. It is `clear` where both leads are."""
    for a, b in combinations([one for one in differences if one["success"]], 2):
        same = all(a[key] == b[key] for key in ("split", "model")) and a["minus"]["model"] == b["minus"]["model"]
        if same and a["success"]["mean"] * b["success"]["mean"] < -_ROUNDING:
            ahead = {d["harness"]: d["model"] if d["success"]["mean"] > 0 else d["minus"]["model"] for d in (a, b)}
            yield {"split": a["split"], "ahead": ahead, "clear": a["clear"] and b["clear"]}
