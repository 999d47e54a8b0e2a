"""`localrl report`: from run folders to a file."""

import os
from collections.abc import Sequence
from pathlib import Path

from localrl import console
from localrl.errors import InputError
from localrl.files import created, destination, is_sealed, sealed, set_aside
from localrl.report.result import Report

NAME = "report.html"
_TITLE = " · localrl report</title>"


def write(paths: Sequence[Path], out: Path | None = None) -> Report:
    """It does not hold the run's folder, and writes nothing but the page."""
    from localrl.report.page import RunAnalysis, render
    from localrl.report.reading import read_run

    if not paths:
        raise InputError("Name a run folder to report on.")
    is_named, out = out is not None, out or paths[0] / NAME
    if out.suffix.lower() not in (".html", ".htm") or os.path.isdir(out):  # noqa: PTH112 It never raises.
        raise InputError(f"Cannot write the page to {out}. Name a file that ends in .html with --out.")
    analyses = [RunAnalysis.of(read_run(path, name)) for path, name in zip(paths, _names(paths), strict=True)]

    def objection(place: Path) -> str | None:
        """A run's own page must follow the run, so an edited one makes way."""
        text = _text_of(place)
        if is_sealed(text, "page") or (_TITLE in text and not is_named):
            return None
        return "is not a page of localrl's, or has been edited. Name another file with --out."

    destination(out, objection)
    page = sealed(render(analyses), "page")
    with created(out, objection) as partial:
        partial.write_bytes(page.encode())
        if (place := out.resolve()).exists() and not is_sealed(_text_of(place), "page") and not objection(place):
            console.say(f"{out} may have been edited. That one is now {set_aside(place, place.parent)}.")
    out = out if out.is_file() else place
    return Report(out, {s.run.name: [finding.title for finding in s.findings if finding.problem] for s in analyses})


def write_or_warn(path: Path, name_problems: bool = False) -> None:
    """For the end of a run, whose results are worth more than their page."""
    try:
        (problems,) = write([path]).problems.values()
    except Exception as error:
        console.warn(f"The report could not be written: {error!r}. To try again: localrl report {path}")
        return
    for problem in problems if name_problems else ():
        console.warn(f"{problem}. The report has the evidence, and what to change.")


def _text_of(page: Path) -> str:
    return page.read_bytes().decode(errors="replace") if page.is_file() else ""


def _names(paths: Sequence[Path]) -> list[str]:
    """The folders' names. Those that are alike get their parent's too, or else a number."""
    resolved = [path.resolve() for path in paths]
    if twice := [path for path, place in zip(paths, resolved, strict=True) if resolved.count(place) > 1]:
        raise InputError(f"{twice[0]} is named twice.")
    names = [path.name for path in resolved]
    names = [f"{path.parent.name}/{path.name}" if names.count(path.name) > 1 else path.name for path in resolved]
    return [f"{name} ({place})" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]
