"""Whole-word matching, so that `pan` never finds `pantry`."""

import re

_COMMON = frozenset(
    {"a", "an", "and", "are", "at", "for", "from", "i", "in", "is", "it", "my", "of", "on", "some", "the", "to", "with"}
)
_FILLERS = _COMMON - {"at", "for", "from", "in", "on", "with"}
_PUNCTUATION = re.compile(r"""(?<=\S)[.,;:!?]+(?!\S)|["'`]""")


def keywords(text: str) -> list[str]:
    return [word for word in re.findall(r"[^\W_]+", text.lower()) if word not in _COMMON]


def gist(text: str) -> str:
    """Texts with one gist say the same. Unlike keywords, it tells `to Oslo` from `from Oslo`, and `C++` from `C#`."""
    tokens = re.findall(r"\w+|\S", _PUNCTUATION.sub(" ", text.lower()))
    return " ".join(token for token in tokens if token not in _FILLERS)


def kind_of(thing: str) -> str:
    """`mug 2` is a `mug`."""
    return re.sub(r" \d+$", "", thing)


def mentions(query: str, thing: str) -> bool:
    """`mug` and `mug 2` both mention `mug 2`. `mug 1` does not."""
    kind = re.escape(kind_of(thing))
    return bool(re.search(rf"\b(?:{re.escape(thing)}|{kind}(?:e?s)?(?! \d))\b", query, re.IGNORECASE))
