"""Renders the page. It has no script, and its policy lets it load nothing."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files
from typing import Any

from jinja2 import ChainableUndefined, Environment, PackageLoader
from markupsafe import Markup

from localrl.records import clipped
from localrl.report import builds, curves, figures, scores, viewer, waste
from localrl.report.diagnoses import diagnose
from localrl.report.episodes import EpisodeLocation, Results, held_out, index
from localrl.report.learning import Finding
from localrl.report.privacy import Scrubber, pathless
from localrl.report.reading import RunSnapshot
from localrl.report.settings import differing, settings_of
from localrl.report.store import store_of
from localrl.report.verdict import verdict

_EPISODE_BYTES = 5_000_000
"""For all the runs of a page together. Every other part is small, whatever a run's length."""
_LONGEST_TEXT = 4_000


@dataclass(frozen=True)
class RunAnalysis:
    """A run, and all that the page works out from it."""

    run: RunSnapshot
    results: Results
    differences: list[scores.Difference]
    waste: scores.WasteCounts
    verdict: list[str]
    findings: list[Finding]

    @classmethod
    def of(cls, run: RunSnapshot) -> "RunAnalysis":
        results = held_out(run)
        differences, wasted = scores.differences(results), scores.waste_counts(results)
        return cls(run, results, differences, wasted, verdict(run, differences, wasted), diagnose(run, differences))


def render(analyses: Sequence[RunAnalysis]) -> str:
    runs, first = [analysis.run for analysis in analyses], analyses[0]
    environment = _environment(Scrubber(runs))
    style = (files("localrl.report") / "templates/style.css").read_text(encoding="utf-8")
    return environment.get_template("page.html.jinja").render(
        analyses=analyses,
        style=Markup(style),
        style_hash=Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        viewer_of=partial(_viewer, environment, _EPISODE_BYTES // len(runs)),
        curves=curves,
        builds=builds,
        differing=differing(runs),
        between=[
            difference
            for analysis in analyses[1:]
            for difference in scores.between(analysis.run.name, analysis.results, first.run.name, first.results)
        ],
    )


def _viewer(environment: Environment, budget: int, analysis: RunAnalysis) -> dict[str, Any]:
    """Fills each selection until its share of the bytes is used, which bounds the page's size."""
    template, episodes = environment.get_template("task_view.html.jinja"), index(analysis.run)
    shown: set[EpisodeLocation] = set()
    filled = []
    for selection in viewer.selections(analysis.results, episodes):
        left, parts, counts = selection.share * budget, [], Counter[str]()
        for task_view in selection.task_views:
            html = template.render(task_view=task_view, open=not shown)
            if (left := left - len(html.encode())) < 0:
                break
            parts.append(Markup(html))
            counts.update(("all", *task_view.filters))
            shown.update(column.place for column in task_view.columns)
        if parts:
            filled.append({"selection": selection, "parts": parts, "counts": counts})
    return {"selections": filled, "shown": len(shown), "total": episodes.total}


def _environment(scrubber: Scrubber) -> Environment:
    def clip(text: Any, most: int) -> str:
        return clipped(scrubber.clean(str(text)), most)  # In this order, or half of a secret would pass.

    def finalize(value: Any) -> Any:
        """Every value passes here on its way to be escaped. Markup is what a template has rendered."""
        return value if isinstance(value, Markup | int | float) else clip(value, _LONGEST_TEXT)

    environment = Environment(
        loader=PackageLoader("localrl.report"),
        autoescape=True,
        undefined=ChainableUndefined,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = (figures.figure, figures.percent, figures.span, figures.duration, figures.counted)
    own = (*formats, figures.number, figures.all_calls, pathless, viewer.reply)
    environment.filters |= {function.__name__: function for function in (*own, clip)} | {"named": figures.title}
    environment.globals |= {function.__name__: function for function in (settings_of, store_of, scores.by_kind)}
    environment.globals |= {"FILTERS": viewer.FILTERS, "why_wasted": waste.reason, "MOST_KINDS": scores.MOST_KINDS}
    return environment
