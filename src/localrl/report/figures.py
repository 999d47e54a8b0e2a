"""Reads numbers from records, which may lack them or hold NaN, and formats them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from localrl.recipe.stages import TITLES

Row = dict[str, Any]
MISSING = "\N{EN DASH}"
_TITLES = {"base": "Base", "start": "Start"} | TITLES


def at(record: Any, *keys: str) -> Any:
    """What is under the keys, or None."""
    for key in keys:
        record = record.get(key) if isinstance(record, Mapping) else None
    return record


def number(record: Any, *keys: str) -> float | None:
    value = at(record, *keys)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def numbers(rows: Iterable[Row], *keys: str) -> list[float]:
    return [value for row in rows if (value := number(row, *keys)) is not None]


def mean(rows: Iterable[Row], *keys: str) -> float:
    """It is 0 where no row has the figure."""
    return fmean(numbers(rows, *keys) or [0])


def all_calls(score: Any) -> float | None:
    """Harness calls and tool calls together. Release 0.1 counted only the first."""
    harness = number(score, "harness_calls")
    return None if harness is None else harness + (number(score, "tool_calls") or 0)


def figure(value: Any, form: str = ".2f", scale: float = 1) -> str:
    if (finite := number(value)) is None:
        return MISSING
    return format(finite * scale, form.replace("+", "+z")).replace("-", "\N{MINUS SIGN}")


def percent(value: Any) -> str:
    """To a tenth of a point, which is left out where it is 0."""
    return figure(value, ".1%").replace(".0%", "%")


def span(interval: Any, form: str = ".1%", scale: float = 1) -> str:
    return " to ".join(figure(end, form, scale) for end in interval) if interval else MISSING


def duration(seconds: Any) -> str:
    value = number(seconds) or 0
    return f"{value:.0f} s" if value < 90 else f"{value / 60:.0f} min" if value < 5400 else f"{value / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def title(model: str) -> str:
    return _TITLES.get(model, model)


def share_of_replies(rows: list[Row], key: str) -> float:
    """A row holds means over its episodes."""
    some, replies = (sum(mean([row], name) * mean([row], "episodes") for row in rows) for name in (key, "steps"))
    return some / (replies or 1)


def share_of_episodes(rows: list[Row], *endings: str) -> float:
    """Of those that were played to an end."""
    return sum(sum(numbers(rows, "endings", name)) for name in endings) / (sum(numbers(rows, "episodes")) or 1)


def steps_of(rows: list[Row]) -> str:
    first, last = rows[0]["step"], rows[-1]["step"]
    return f"step {first}" if first == last else f"steps {first} to {last}"
