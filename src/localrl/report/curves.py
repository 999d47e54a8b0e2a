"""Which charts a run's metrics give."""

from collections.abc import Iterator, Sequence

from localrl.records import HARNESS_PARAMETERS
from localrl.report.charts import Chart, Point, Series, chart
from localrl.report.figures import Row, at, number
from localrl.report.reading import RunSnapshot

_COLOURS = 8


def of_run(run: RunSnapshot) -> list[Chart]:
    return list(filter(None, [*_grpo(run.steps("grpo"), run.steps("validation")), *_losses(run)]))


def of_runs(runs: Sequence[RunSnapshot]) -> list[Chart]:
    def each(key: str) -> list[Series]:
        return [Series(run.name, colour(place), _points(run.steps("grpo"), key)) for place, run in enumerate(runs)]

    tools = each("tool_calls")
    charts = (
        chart("Success", "Training episodes won, by GRPO step.", each("success"), rate=True),
        chart("Harness calls", "In an episode, by GRPO step.", each("harness_calls")),
        chart("Tool calls", "In an episode, by GRPO step.", tools) if any(map(_ever, tools)) else None,
        chart("Flat groups", "Groups that teach nothing, by GRPO step.", each("flat_groups"), rate=True),
    )
    return list(filter(None, charts))


def colour(place: int) -> str:
    return f"c{place % _COLOURS}"


def _grpo(rows: list[Row], validations: list[Row]) -> Iterator[Chart | None]:
    success = [
        Series("training", "c0", _points(rows, "success")),
        Series("validation", "c1", _points(validations, "success"), dots=True),
    ]
    yield chart("Success", "Episodes won, by GRPO step.", success, rate=True)

    counted = [row for row in rows if at(row, "calls")]
    calls = [
        Series(name, name, [(row["step"], number(row, "calls", name) or 0) for row in counted])
        for name in sorted(HARNESS_PARAMETERS, key=lambda name: -_late_use(counted, name))
    ]
    used = [one for one in calls if _ever(one)] or [Series("none", "plain", _points(rows, "harness_calls"))]
    yield chart("Harness calls, by action", "In an episode, by GRPO step.", used, stack=True)
    yield chart("Tool calls, by name", "In an episode, by GRPO step.", _tool_calls(rows), stack=True)
    needless = Series("needless calls", "c5", _points(rows, "needless_calls"))
    yield chart("Needless calls", "Worth less than their price, in a won episode, by GRPO step.", [needless])

    names = dict.fromkeys(name for row in rows for name in at(row, "rewards") or ())
    terms = [Series(name, colour(place), _points(rows, "rewards", name)) for place, name in enumerate(names)]
    terms = [one for one in terms if _ever(one) or one.name not in ("protect_wins", "veto")]
    total = Series("total", "ink", _points(rows, "reward"))
    yield chart("Reward terms", "Weighted means for an episode, by GRPO step.", [*terms, total])

    waste = [
        Series("flat groups", "c4", _points(rows, "flat_groups")),
        Series("invalid replies", "c1", _shares(rows, "invalid")),
        Series("cut-off replies", "c5", _shares(rows, "cut_off")),
    ]
    yield chart("Flat groups and bad replies", "A flat group's rollouts all have one reward.", waste, rate=True)
    yield chart("Gradient norm", "Before clipping, by GRPO step.", [Series("norm", "c0", _points(rows, "grad_norm"))])
    yield chart("KL from the start of GRPO", "In nats a token.", [Series("KL", "c0", _points(rows, "kl"))])
    imitation = Series("loss", "c0", _points(rows, "imitation_loss"))
    yield chart("Imitation loss", "On wins without their needless calls, in nats a token.", [imitation])


def _tool_calls(rows: list[Row]) -> list[Series]:
    """A step's row lacks a tool that it never called."""
    counted = [row for row in rows if "calls_by_name" in row]
    names = sorted({name for row in counted for name in at(row, "calls_by_name") or ()})
    return [
        Series(name, colour(place), [(row["step"], number(row, "calls_by_name", name) or 0) for row in counted])
        for place, name in enumerate(names)
    ]


def _losses(run: RunSnapshot) -> Iterator[Chart | None]:
    for stage, key, title in (
        ("sft", "loss", "SFT loss"),
        ("distill", "kl", "KL from the teacher"),
        ("verifier", "loss", "The verifier's loss"),
    ):
        yield chart(title, "In nats a token, by step.", [Series(key, "c0", _points(run.steps(stage), key))])


def _points(rows: list[Row], *keys: str) -> list[Point]:
    return [(row["step"], value) for row in rows if (value := number(row, *keys)) is not None]


def _shares(rows: list[Row], key: str) -> list[Point]:
    """Of all replies."""
    replies = dict(_points(rows, "steps"))
    return [(step, value / replies[step]) for step, value in _points(rows, key) if replies.get(step)]


def _late_use(rows: list[Row], action: str) -> float:
    """What lasts goes at the bottom of the stack, where it is easiest to read."""
    return sum(value for _, value in _points(rows[len(rows) // 2 :], "calls", action))


def _ever(series: Series) -> bool:
    return any(value for _, value in series.points)
