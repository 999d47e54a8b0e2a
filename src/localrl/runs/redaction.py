"""The one redaction for what may leave the machine: pushes, reports, logs, and what `track` reads of a project.

It knows the common forms of keys, email addresses and home paths, and cannot know every secret.
"""

import os
import re
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import Any

MASK = "[redacted]"
_SHORTEST = 8
_SECRET_NAME = r"(?:api[_-]?key|access[_-]?key|private[_-]?key|secret(?:[_-]?key)?|token|passw(?:or)?d|authorization)"
_NAMED = re.compile(rf"(?i).*{_SECRET_NAME}")
_VARIABLE = re.compile(r"(?i)(?:(?:^|_|api)key|token|secret|passw(?:or)?d)(?:_|$)")
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=[\d\[]m))"
"""Of a word, also after a line break in JSON or a terminal's colour code."""
_PREFIXES = (
    r"[sr]k[-_](?=[\w-]{0,200}\d)|(?:hf|npm)_(?=[A-Za-z0-9]{30})"
    r"|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AIza|gsk_|pypi-Ag"
)
_FORMS = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
    rf"|{_START}(?:(?:{_PREFIXES})[\w-]{{16,}}|(?:AKIA|ASIA)[A-Z0-9]{{16}}\b"
    r"|eyJ[\w-]{8,500}+\.[\w-]{8,}+\.[\w-]*)",
    re.DOTALL,
)
_SIGN = rf"(?:{_SECRET_NAME}|(?-i:_(?:KEY|KEY_BASE|PASS|PWD)))"
_BARE = r"[\w!@#%^&*+/=.-]"
_AFTER_A_SIGN = (
    re.compile(r"(?i)(\bbearer\s+|authorization\W{1,6}(?:basic|token)\s+)(?=[a-z]*[\d._~+/=-]\w)[\w.~+/=-]{8,}"),
    re.compile(r"(://[^\s:/@]{0,200}:)[^\s/@]{1,200}(?=@)"),
    re.compile(rf"""(?i)({_SIGN}\\?["']?\s*[:=]\s*\\?["'])(?![\s$<{{])[^\n"'\\]{{6,200}}(?=\\?["'])"""),
    # A bare value needs a digit, so that `token = next_token` stays code.
    re.compile(rf"(?i)({_SIGN}(?:\s*[:=]\s*|\s+is\s+)|--{_SIGN} +)(?={_BARE}{{0,200}}\d){_BARE}{{6,}}+(?![(\[])"),
)
_NUMBERED = re.compile(r"&#(42|45|95);")
"""`*`, `-` and `_`, which keys hold, as our Markdown files may write them."""
_NOWHERE = "redacted.invalid"
_LATIN = r"A-Za-z0-9_À-ɏ"
_EMAIL = re.compile(
    rf"(?:(?<![{_LATIN}])(?!(?<=\\)[nrt])|(?<=\\[nrt]))(?!git@)[{_LATIN}][{_LATIN}.+%-]{{0,63}}+"
    rf"@(?!{re.escape(_NOWHERE)}|\dx\.)(?:[\w-]{{1,63}}+\.){{1,8}}[A-Za-z]{{2,24}}(?![A-Za-z0-9])"
)
"""Neither git's remote nor `icon@2x.png` is one."""
_LOGIN = r"[\w-]+(?:\.[\w-]+)*"
HOMES = rf"(?:/mnt/[a-z]|/var)?/(?:home|Users)/{_LOGIN}"
_WINDOWS_HOMES = rf"[A-Za-z]:[\\/]{{1,2}}Users[\\/]{{1,2}}(?:[\w. -]{{1,40}}(?=\\)|{_LOGIN})"
_PATH_START = r"(?:(?<![\w.~/…-])|(?<=file://)|(?<=\\[nrt])|(?<=[\d\[]m)|(?<=-[IL]))"


class Redactor:
    """Masks keys, email addresses and home paths in a text, or in every text of nested lists and dicts.

    A key becomes `[redacted]`, and a home folder `~`. Each email address gets a numbered stand-in, so that a reader, or
    a model that learns from a log, can still tell which are the same.
    """

    def __init__(self, keys: Iterable[str] = ()) -> None:
        """Besides `keys`, it knows the values of this process's variables that are named like secrets."""
        named = (value for name, value in os.environ.items() if _VARIABLE.search(name) and len(value) >= _SHORTEST)
        longest_first = sorted({*filter(None, keys), *named}, key=len, reverse=True)
        # A short one, such as `test`, may be a part of other words.
        known = [re.escape(key) if len(key) >= _SHORTEST else rf"\b{re.escape(key)}\b" for key in longest_first]
        self._known = re.compile("|".join(known) or "(?!)")
        own = [rf"{re.escape(str(Path.home()))}(?!\.?[\w-])"] if Path.home().name else []
        self._homes = re.compile(rf"(?=/|.:){_PATH_START}(?:{'|'.join([*own, HOMES, _WINDOWS_HOMES])})")
        self._stand_ins: dict[str, str] = {}
        self._numbers = count(1)

    def __call__(self, value: Any) -> Any:
        return self._walk(value, self._without_persons)

    def keys_only(self, value: Any) -> Any:
        """For the user's own working files, which need their addresses and paths."""
        return self._walk(value, lambda text: text)

    def _walk(self, value: Any, then: Callable[[str], str]) -> Any:
        if isinstance(value, str):
            return then(self._without_keys(value))
        if isinstance(value, list | tuple):
            return type(value)(self._walk(item, then) for item in value)
        if not isinstance(value, dict):
            return value
        masked = {}
        for name, item in value.items():
            is_secret = isinstance(item, str) and item and _NAMED.fullmatch(str(name))
            if isinstance(name, str):  # A short key, such as `test`, must not rename a field.
                name = then(self._without_keys(name) if len(name) >= _SHORTEST else name)
            masked[name] = MASK if is_secret else self._walk(item, then)
        return masked

    def _without_keys(self, text: str) -> str:
        bare = _NUMBERED.sub(lambda found: chr(int(found[1])), text)
        masked = _FORMS.sub(MASK, self._known.sub(MASK, bare))
        for pattern in _AFTER_A_SIGN:
            masked = pattern.sub(rf"\1{MASK}", masked)
        return text if masked == bare else masked

    def _without_persons(self, text: str) -> str:
        return self._homes.sub("~", _EMAIL.sub(self._stand_in, text) if "@" in text else text)

    def _stand_in(self, found: re.Match[str]) -> str:
        address = found[0].lower()
        known = self._stand_ins.get(address)
        return known or self._stand_ins.setdefault(address, f"email{next(self._numbers)}@{_NOWHERE}")
