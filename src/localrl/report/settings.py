"""Recipes as text, and where they differ."""

import json
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from localrl.recipe.paths import path_settings
from localrl.records import flattened
from localrl.report.figures import MISSING
from localrl.report.privacy import pathless
from localrl.report.reading import RunSnapshot
from localrl.runs.redaction import Redactor


def settings_of(run: RunSnapshot) -> dict[str, str]:
    """Those that are set. A path keeps only its last part, and an adapter's also its stage.

    A key is known here by its setting's name. The page masks the rest, as it does in all its text.
    """
    raw = deepcopy(run.recipe)
    for setting in path_settings(raw):
        if (path := Path(setting.value)).is_absolute() or ".." in path.parts:
            setting.set(f"…/{path.parent.name}/adapter" if path.name == "adapter" else f"…/{path.name}")
    return {
        key: pathless(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
        for key, value in flattened(Redactor().keys_only(raw), keep_empty=True).items()
        if value not in (None, [])
    }


def differing(runs: Sequence[RunSnapshot]) -> dict[str, list[str]]:
    """A stage that only some of the runs have takes one line."""
    each = [settings_of(run) for run in runs]
    result = {}
    for key in dict.fromkeys(key for settings in each for key in settings):
        section = key.partition(".")[0]
        having = [run for run in runs if run.setting(section) is not None]
        if len(having) < len(runs):
            result[section] = ["null" if run.setting(section) is None else "set" for run in runs]
        if len({repr(run.setting(key)) for run in having}) > 1:
            result[key] = [settings.get(key, MISSING) for settings in each]
    return result
