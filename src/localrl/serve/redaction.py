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
_FORMS = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
    r"|(?<![A-Za-z0-9])(?:[sr]k[-_](?=[\w-]{0,200}\d)|hf_(?=[A-Za-z0-9]{30})|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AIza|gsk_"
    r"|npm_(?=[A-Za-z0-9]{30})|pypi-Ag)[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
    re.DOTALL,
)
_AFTER_A_SIGN = (
    re.compile(r"(?i)(\bbearer\s+|authorization\W{1,6}(?:basic|token)\s+)(?=[a-z]*[\d._~+/=-]\w)[\w.~+/=-]{8,}"),
    re.compile(r"(://[^\s:/@]{1,200}:)[^\s/@]{1,200}(?=@)"),
    # A bare value needs a digit, so that `token = next_token` stays code.
    re.compile(rf"""(?i)({_SECRET_NAME}\\?["']?\s*[:=]\s*\\?["'])[^\s"'\\$<{{]{{6,}}(?=\\?["'])"""),
    re.compile(
        rf"(?i)({_SECRET_NAME}(?:\s*[:=]\s*|\s+is\s+))(?=[\w!@#%^&*+/=.-]{{0,200}}\d)[\w!@#%^&*+/=.-]{{6,}}+(?![(\[])"
    ),
)


class Redactor:
    def __init__(self, keys: Iterable[str] = ()) -> None:
        """Besides `keys`, it knows the values of this process's variables that are named like secrets."""
        named = (value for name, value in os.environ.items() if _VARIABLE.search(name) and len(value) >= _SHORTEST)
        self._keys = sorted({*filter(None, keys), *named}, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, dict):
            return {
                self(name): MASK if isinstance(item, str) and item and _NAMED.fullmatch(name) else self(item)
                for name, item in value.items()
            }
        if not isinstance(value, str):
            return value
        for key in self._keys:
            value = value.replace(key, MASK)
        value = _FORMS.sub(MASK, value)
        for pattern in _AFTER_A_SIGN:
            value = pattern.sub(rf"\1{MASK}", value)
        return value
