"""The geometry of a chart over steps. Positions are percentages of its width and height, so text keeps its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from localrl.report.figures import figure

Point = tuple[float, float]
MOST_POINTS = 100
_LARGEST = 1e300
_OVERHANG = 3
"""Of the first and the last strip, which are otherwise half as wide as the rest."""


@dataclass(frozen=True)
class Series:
    """One line of a chart. `colour` is a class of the style sheet."""

    name: str
    colour: str
    points: list[Point]
    dots: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart that is ready to draw: its points and ticks are percentages of its size."""

    title: str
    note: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    tips: list[tuple[float, float, str]]
    """The left edge, the width and the text of each strip that shows a step's figures."""
    stacked: bool


def chart(title: str, note: str, series: Sequence[Series], *, rate: bool = False, stack: bool = False) -> Chart | None:
    """A `rate` runs from 0 to 100%. Series that `stack` have the same steps. With nothing to draw, it is None."""
    own = [replace(one, points=_thinned(one.points)) for one in series if one.points]
    if not own:
        return None
    if any(len(one.points) > MOST_POINTS for one in series):
        note += " Neighbouring steps are averaged."
    drawn = _piled(own) if stack else own
    steps, values = (sorted(axis) for axis in zip(*(point for one in drawn for point in one.points), strict=True))
    first, last = (steps[0], steps[-1]) if steps[0] < steps[-1] else (steps[0] - 1, steps[0] + 1)
    levels = [0, 0.25, 0.5, 0.75, 1] if rate else ticks(min(values[0], 0), max(values[-1], 0))

    def x(step: float) -> float:
        return round(100 * (step - float(first)) / float(last - first), 2)

    def y(value: float) -> float:
        return round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 2)

    told: dict[float, list[str]] = {}
    for one in own:
        for step, value in one.points:
            told.setdefault(step, []).append(f"{one.name}: {figure(value, '.0%' if rate else '.3g')}")
    edges = [-_OVERHANG, *(x((a + b) / 2) for a, b in pairwise(sorted(told))), 100 + _OVERHANG]
    strips = zip(sorted(told), pairwise(edges), strict=True)
    return Chart(
        title,
        note,
        [replace(one, points=[(x(step), y(value)) for step, value in one.points]) for one in drawn],
        [(x(step), f"{step:,.0f}") for step in ticks(first, last, 5) if first <= step <= last and step % 1 == 0],
        [(y(level), figure(level, ".0%" if rate else "g")) for level in levels],
        [
            (left, round(right - left, 2), "\n".join([f"Step {step:.0f}", *told[step]]))
            for step, (left, right) in strips
        ],
        stack,
    )


def ticks(low: float, high: float, most: int = 4) -> list[float]:
    """Round numbers that enclose the range, in about `most` intervals."""
    high = high if high - low > 1e-12 else low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    size = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= most + 1)
    return [count * size for count in range(math.floor(low / size + 1e-9), math.ceil(high / size - 1e-9) + 1)]


def _thinned(points: list[Point]) -> list[Point]:
    size = math.ceil(len(points) / MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(part[-1][0], fmean(max(-_LARGEST, min(value, _LARGEST)) for _, value in part)) for part in parts]


def _piled(series: list[Series]) -> list[Series]:
    """Each on top of the ones before it. The tallest is first, as it is painted first."""
    piled = series[:1]
    for one in series[1:]:
        points = zip(one.points, piled[-1].points, strict=True)
        piled.append(replace(one, points=[(step, value + under) for (step, value), (_, under) in points]))
    return piled[::-1]
