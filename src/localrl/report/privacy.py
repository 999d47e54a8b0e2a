"""Keeps secrets, email addresses and this machine's paths off a page that is made to be passed around."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from localrl import console
from localrl.recipe.paths import path_settings
from localrl.records import flattened
from localrl.report.reading import RunSnapshot
from localrl.runs.redaction import HOMES, Redactor

_REST = r"""(?:/[^\s/"'`:;,()<>]+)*"""
_START = r"(?<![\w.~/…<-])"
_ANY_PATH = re.compile(rf"{_START}(?=/[\w.]){_REST}")


class Scrubber:
    """Masks secrets and this machine's paths in any text. Other paths stay, as they may be a task's own."""

    def __init__(self, runs: Sequence[RunSnapshot]) -> None:
        variables = (value for run in runs for key, value in flattened(run.recipe).items() if key.endswith("key_env"))
        self._redact = Redactor(os.environ.get(str(name), "") for name in variables)
        named = [Path(setting.value) for run in runs for setting in path_settings(run.recipe)]
        places = [Path.cwd(), Path(sys.prefix), Path(__file__).parents[1], Path(tempfile.gettempdir()), *named]
        places += [place for run in runs for place in (run.folder.path.absolute(), run.folder.path.resolve())]
        roots = {root for place in places for root in (place, *place.parents) if root.is_absolute() and root.parts[2:]}
        roots |= {Path.home()} - {Path("/")}
        known = "|".join(re.escape(str(root)) for root in sorted(roots, key=lambda root: -len(str(root))))
        self._paths = re.compile(rf"(?:{_START}|(?<=file://))(?:{known}|{HOMES})(?![\w-]){_REST}")
        self.clean = lru_cache(4096)(self._clean)

    def _clean(self, text: str) -> str:
        text = self._redact(self._paths.sub(_last_part, text))
        return console.plain(text.replace("\r\n", "\n")).encode(errors="replace").decode()


def pathless(text: Any) -> str:
    """For what localrl or a library wrote, in which any path is this machine's."""
    return _ANY_PATH.sub(_last_part, str(text))


def _last_part(found: re.Match[str]) -> str:
    is_home = re.fullmatch(HOMES, found[0]) or found[0] == str(Path.home())
    return "~" if is_home else f"…/{found[0].rpartition('/')[2]}"
