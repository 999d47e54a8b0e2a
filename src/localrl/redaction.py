"""Takes keys and tokens out of what is written to disk. It knows common forms, and cannot know every secret."""

import os
import re
from collections.abc import Iterable
from typing import Any

MASK = "[redacted]"
_SHORTEST = 8
_SECRET_NAME = r"(?:api[_-]?key|access[_-]?key|private[_-]?key|secret(?:[_-]?key)?|token|passw(?:or)?d|authorization)"
_NAMED = re.compile(rf"(?i).*{_SECRET_NAME}")
_VARIABLE = re.compile(r"(?i)(?:^|_)(?:key|token|secret|passw(?:or)?d)(?:_|$)")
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


class Redactor:
    def __init__(self, keys: Iterable[str] = ()) -> None:
        """Besides `keys`, it knows the values of this process's variables that are named like secrets."""
        named = (value for name, value in os.environ.items() if _VARIABLE.search(name) and len(value) >= _SHORTEST)
        longest_first = sorted({*filter(None, keys), *named}, key=len, reverse=True)
        # A short one, such as `test`, may be a part of other words.
        known = [re.escape(key) if len(key) >= _SHORTEST else rf"\b{re.escape(key)}\b" for key in longest_first]
        self._known = re.compile("|".join(known) or "(?!)")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, dict):
            return {
                (self(name) if len(name) >= _SHORTEST else name): MASK
                if isinstance(item, str) and item and _NAMED.fullmatch(name)
                else self(item)
                for name, item in value.items()
            }
        if not isinstance(value, str):
            return value
        value = _FORMS.sub(MASK, self._known.sub(MASK, value))
        for pattern in _AFTER_A_SIGN:
            value = pattern.sub(rf"\1{MASK}", value)
        return value
