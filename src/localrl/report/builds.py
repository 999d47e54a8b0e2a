"""Which export build to use, and the commands that run each."""

import shlex
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from localrl.export.manifest import runtime_command
from localrl.report.figures import Row, number
from localrl.report.reading import RunSnapshot

_PREFERRED = ("gguf", "merged", "fp8")
"""The order in which `localrl serve` picks from an export folder, and then the build that is meant for vLLM."""


@dataclass(frozen=True)
class Usage:
    """The recommended build or adapter, with commands to run from the folder that the report is about."""

    name: str
    path: str
    why: str
    serve: str
    play: str | None
    """None where the run has no environment to play."""


def recommended(run: RunSnapshot) -> Usage | None:
    """A build, or else the last adapter. One that passed its check comes before any that is unchecked."""
    if builds := [build for build in _usable(run) if build["format"] in _PREFERRED]:
        best = min(builds, key=lambda b: (not b.get("ok"), _PREFERRED.index(b["format"]), -(number(b, "bytes") or 0)))
        rivals = [build for build in builds if (build["format"], build.get("ok")) == (best["format"], best.get("ok"))]
        why = "It is the largest GGUF build that passed its check." if rivals[1:] else "It passed its check."
        why = why if best.get("ok") else "It has not been checked against the trained model."
        return _usage(run, f"the {best['name']} build", run.folder.export / best["path"], why)
    why = "No build is fit to use, for the reasons below." if run.builds else "Nothing has been exported."
    stages = run.folder.trained_stages()
    return _usage(run, "the adapter", run.folder.adapter(stages[-1]), why) if stages else None


def runtime_commands(run: RunSnapshot) -> dict[str, str]:
    """By build, the model card's command for a runtime other than localrl."""
    length, commands = run.setting("model.max_length"), {}
    for build in _usable(run):
        path = _relative(run, run.folder.export / build["path"])
        commands[build["name"] + ("" if build.get("ok") else ", unchecked")] = runtime_command(build, path, length)
    return commands


def _usable(run: RunSnapshot) -> list[Row]:
    """Of each name, the newest entry decides. A Modelfile is only as good as the GGUF build under it."""
    newest = {build.get("name"): build for build in run.builds}
    fit = {
        name: build
        for name, build in newest.items()
        if build.get("path") and build.get("ok") is not False and not build["outdated"] and not build["missing"]
    }
    return [build for build in fit.values() if not build.get("gguf") or build["gguf"] in fit]


def _usage(run: RunSnapshot, name: str, place: Path, why: str) -> Usage:
    path = _relative(run, place)
    play = shlex.join(["localrl", "chat", path, "--play"]) if run.setting("env") else None
    return Usage(name, path, why, shlex.join(["localrl", "serve", path]), play)


def _relative(run: RunSnapshot, place: Path) -> str:
    within = (run.improvement.get("best") or "start") if run.improvement else ""
    return str(PurePosixPath(within, *place.relative_to(run.folder.path).parts))
