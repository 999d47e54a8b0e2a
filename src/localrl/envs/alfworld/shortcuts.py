"""Caches the work that TextWorld repeats, in a worker's process. None of this changes a game's text."""

import gzip
import os
import sys
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

_GAMES_KEPT = 16
_TEMPLATES_KEPT = 4096


def spare_repeated_work(translations: Path) -> None:
    """`translations` is a folder that the workers share."""
    import fast_downward
    from textworld.envs.pddl import textgen
    from textworld.envs.pddl.textgen.parser import CSGParser
    from textworld.logic.parser import GameLogicParser

    # Nearly all of loading a game is translating it for the planner. TextWorld does that four times: at loading and at
    # resetting, each once more for a search that is never asked for.
    translate = lru_cache(_GAMES_KEPT)(_translate)
    fast_downward.pddl2sas = lambda domain, problem, **options: translate(domain, problem, translations)
    # Each step words every admissible command, parsing its template anew and deeply copying names that never change.
    for parser in (CSGParser, GameLogicParser):
        parser.parse = lru_cache(_TEMPLATES_KEPT)(parser.parse)
    textgen.copy_context = lambda context: context | {name: dict(context[name]) for name in ("variables", "mapping")}


def _translate(domain: str, problem: str, folder: Path) -> Any:
    """The parsed game and its translation. Where any worker has made the second, it is only parsed."""
    from fast_downward.interface import pddl2sas

    saved = folder / sha256((domain + problem).encode()).hexdigest()
    if saved.is_file():
        text = gzip.decompress(saved.read_bytes()).decode()
        sys.argv = ["translate.py", "domain", "task"]  # Importing the translator reads them.
        known = SimpleNamespace(output=lambda stream: stream.write(text))
        with patch("fast_downward.translate.translate.pddl_to_sas", lambda task: known):
            return pddl2sas(domain, problem)
    task, text = pddl2sas(domain, problem)
    with suppress(OSError):  # A full disk only costs the shortcut.
        (partial := saved.with_suffix(f".{os.getpid()}")).write_bytes(gzip.compress(text.encode(), compresslevel=3))
        partial.replace(saved)
    return task, text
