"""Compares a reply's final answer with a row's."""

import atexit
import operator
import re
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import closing, suppress
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from localrl.envs.own.remote import IMPORTED, ForkServer
from localrl.envs.protocol import EnvFailure
from localrl.rows.row import unpacked

_MARK = re.compile(r"<answer>|\\boxed\{|\banswer\**\s*:\**|^####(?=.*\s*\Z)", re.IGNORECASE | re.MULTILINE)
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212\uff0d", "-")
)
_TEXT_IN_LATEX = r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}"
_DRESSING = re.compile(r"\*\*|\\?\$|(?<!\\)\\[,!()\[\]]|\\(?=%)|\^\{?\\circ\}?")

_WITH_COMMAS = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?"
_DIGITS = rf"{_WITH_COMMAS}|(?:[1-9]\d{{0,2}}(?: \d{{3}})+(?!\d)|\d+)(?:[.,]\d+)?|(?<![\w.])\.\d+"
_FRACTION = r"(?:\d+ ?)?\\[dt]?frac(?:\{-?\d+\}|\d)(?:\{\d+\}|\d)|(?:\d{1,2} )?\d+ ?/ ?\d+"
_NUMBER = re.compile(rf"(?:(?<![a-z\d)}}])-)?(?:(?P<fraction>{_FRACTION})|(?:{_DIGITS})(?:e[-+]?\d{{1,3}}\b)?)")
_JOINED_BEFORE = re.compile(
    r"""( [a-z_] | \d[.,:'] | \d[ ]:[ ]                            # B5, 1:5
        | ([\d)}] | \b[nxyz]) [ ]* ([-+*/][ ]*\(? | [<>]=?[ ]*)    # 2 + 5, x > 5
        | (\d[ ]*x | != | [\^{√±≤≥≠\u00d7÷·⋅]) [ ]*
        | (\b(sqrt|sin|cos|tan|log|ln)\(? | \\(times|cdot|div|pm|[lgn]eq?)) [ ]*
    )\Z""",
    re.VERBOSE,
)
_JOINED_AFTER = re.compile(
    r"""[ikxyz]\b | [ ]* ( [\^²³⁰¹⁴-⁹¼-¾π√] | \\(pi|sqrt|times|cdot) | [-+*/][ ]*[xyz]\b
                         | (m|b|tr)illion | thousand | hundred | or[ ](more|less|fewer)\b )""",
    re.VERBOSE,
)
_MAYBE = "maybe|perhaps|possibly"
_OR = rf"[ ,;(]*(?:or|{_MAYBE})\b(?:[ ,]+(?:{_MAYBE}|else|it'?s?|is|could|might|be|[a-z] ?=))* *"
_AFTER_AN_ALTERNATIVE = re.compile(rf"(?:\}}|</answer>|\$)(?:\$|\\[)\]])*{_OR}(?:\$|\\[(\[])*\Z", re.IGNORECASE)
_IN_A_LIST = re.compile(r"[ ,;]*(?:and |to )?")
_SPELLING_MATTERS = re.compile(r"0\d[\d./]*|\d+\.\d*[1-9]0+")
"""A code or a version, such as 007 or 3.10."""
_LATEX_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|sqrt")
_FORMULA = re.compile(r"[\^√π]|(?:\d|\b)[a-z] *[-+*/=] *[\d(a-z]|\d *[-+*/=] *\d*[a-z]\b")
_IN_DOLLARS = re.compile(r"\$([^$]+)\$")
_LONGEST_FORMULA = 1000

_mathematics = ForkServer(str(Path(__file__).with_name("mathematics.py")), "localrl.envs.own.mathematics", "equal", 300)
_few_at_a_time = threading.Semaphore(2)
atexit.register(_mathematics.close)


def answers_match(reply: str, expected: object) -> bool:
    """A number is compared with the reply's last one, and text must match whole. A hedge between answers loses."""
    marks = [mark.start() for mark in _MARK.finditer(reply)]
    return all(_matches(reply[:end], expected) for end in _ends_of_alternatives(reply, marks))


def _ends_of_alternatives(text: str, starts: list[int]) -> Iterator[int]:
    """Of the last among marked answers or formulas, and of those before it that an "or" joins to it."""
    yield len(text)
    for start in reversed(starts[1:]):
        if not _AFTER_AN_ALTERNATIVE.search(text[:start][-80:]):
            return
        yield start


def _matches(reply: str, expected: object) -> bool:
    if isinstance(expected, dict | list):
        with suppress(ValueError):
            return bool(unpacked(final_answer(reply).strip().strip("`").removeprefix("json"), "") == expected)
        return False
    given, wanted = final_answer(reply), final_answer(str(expected))
    if number := _as_number(_words(wanted)):
        if not (last := _last_number(given)):
            return False
        return last[0] == number[0] if _is_code(expected) else _same_number(number, last)
    if _words(given).replace(", ", ",") == _words(wanted).replace(", ", ","):
        return True
    if not _is_formula(wanted):
        return False
    starts = [formula.start() for formula in _IN_DOLLARS.finditer(given)]
    formulas = ([given, *_IN_DOLLARS.findall(given[:end])][-1] for end in _ends_of_alternatives(given, starts))
    return all(len(one) <= _LONGEST_FORMULA and _same_formula(_latex(wanted), _latex(one)) for one in formulas)


def final_answer(text: str) -> str:
    """What the last mark introduces, or else the whole text."""
    *_, mark = None, *_MARK.finditer(text)
    if not mark:
        return text
    text = text[mark.end() :]
    if mark[0].endswith("{"):
        return _to_closing_brace(text)
    if mark[0].startswith("<"):
        return re.split("</answer>", text, flags=re.IGNORECASE)[0]
    return text.strip().partition("\n")[0]


def names_a_form(prompt: str) -> bool:
    """Whether it shows one of the marks of a final answer."""
    return bool(_MARK.search(prompt) or re.search(r"\\boxed|####", prompt))


def answer_read(reply: str, expected: object) -> str:
    """The part of a reply that is compared with this answer."""
    given = final_answer(reply)
    last = _last_number(given) if _as_number(_words(final_answer(str(expected)))) else None
    return last[0] if last else given.strip()


def _to_closing_brace(text: str) -> str:
    depth = 1
    for place, character in enumerate(text):
        if not (depth := depth + (character == "{") - (character == "}")):
            return text[:place]
    return text


def _undressed(text: str) -> str:
    text = re.sub(r"(?<=\d)\*\*(?=\d)", "^", text).replace("{,}", ",").translate(_TYPOGRAPHY)
    return _DRESSING.sub("", text)


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFC", _undressed(re.sub(_TEXT_IN_LATEX, r"\1", text)).casefold())
    return re.sub(r"[^\S\n]+", " ", text)


def _words(text: str) -> str:
    return " ".join(_plain(text).split()).removesuffix(".")


def _is_code(expected: object) -> bool:
    return isinstance(expected, str) and bool(_SPELLING_MATTERS.fullmatch(expected.strip()))


def _as_number(text: str) -> re.Match[str] | None:
    """In a row, 3,5 may be two numbers."""
    return _NUMBER.fullmatch(text) if "," not in text or re.fullmatch(f"-?{_WITH_COMMAS}", text) else None


def _last_number(given: str) -> re.Match[str] | None:
    """None for a hedge or a part of something larger. Nothing is worked out, or repeating the question would win."""
    text = re.sub(r"\b([ckm]?m|ft|in)(?:\^\{?[23]\}?|[²³])", r"\1", _plain(given))
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    last = numbers[-1]
    if _JOINED_BEFORE.search(text[: last.start()][-20:]) or _JOINED_AFTER.match(text, last.end()):
        return None
    is_one_value = all(_same_number(last, other) or _same_number(other, last) for other in _offered_beside(numbers))
    return last if is_one_value else None


def _offered_beside(numbers: list[re.Match[str]]) -> Iterator[re.Match[str]]:
    """The alternatives to the last number. "2 hours or 120 minutes" has none, nor has "on day 3, 5 are left"."""
    text, after = numbers[-1].string, numbers[-1].string[numbers[-1].end() :]
    unit = re.match(r" ?(?:%|[^\W\d]+)|", after)
    either = re.compile(rf"(?:{re.escape(unit[0] if unit else '')})?{_OR}")
    may_be_a_list = not re.search(r"\w", after)
    for later, earlier in pairwise(reversed(numbers)):
        between, is_a_change = text[earlier.end() : later.start()], text.endswith("from ", 0, earlier.start())
        if not (either.fullmatch(between) or (may_be_a_list and not is_a_change and _IN_A_LIST.fullmatch(between))):
            return
        yield earlier


def _same_number(wanted: re.Match[str], given: re.Match[str]) -> bool:
    is_percentage = given.string[given.end() :].lstrip().startswith("%")
    if wanted["fraction"]:
        written = _number_in_latex(given)
        readings = [written, f"\\frac{{{written}}}{{100}}"] if is_percentage else [written]
        return any(_same_formula(_number_in_latex(wanted), reading) for reading in readings)
    value = _decimal(wanted[0])
    is_whole = value == value.to_integral_value()
    if given["fraction"]:
        return not is_whole and _same_formula(_number_in_latex(wanted), _number_in_latex(given))
    return _decimal(given[0]) == value or (is_percentage and not is_whole and _decimal(given[0]) == 100 * value)


def _decimal(number: str) -> Decimal:
    has_thousands = re.match(f"-?{_WITH_COMMAS}", number)
    return Decimal(number.replace(" ", "").replace(",", "" if has_thousands else "."))


def _number_in_latex(number: re.Match[str]) -> str:
    if not number["fraction"]:
        return f"{_decimal(number[0]):f}"
    return re.sub(r" ?(\d+) ?/ ?(\d+)", r"\\frac{\1}{\2}", number[0])


def _is_formula(text: str) -> bool:
    """Not a date, a telephone number or a list, which would equal other dates and lists. Not words, either."""
    bare, commands = _LATEX_COMMAND.subn(" ", _latex(text))
    return bool(commands or _FORMULA.search(bare)) and not re.search(r"[^\W\d_]{3}|[@:]", bare)


def _latex(text: str) -> str:
    """Less a unit at its end."""
    text = re.sub(rf"(?<=.){_TEXT_IN_LATEX}(?:\^\d)?$", "", _undressed(text).strip().removesuffix("."))
    return " ".join(re.sub(r"√(\d+)", r"√{\1}", text).replace("√", "\\sqrt").replace("π", "\\pi ").split())


@lru_cache(4096)
def _same_formula(expected: str, given: str) -> bool:
    """A worker that cannot start is an outage. A comparison that outgrows its limits is the reply's fault."""
    with _few_at_a_time, closing(_mathematics.fork()) as process, suppress(EnvFailure, MemoryError):
        return bool(process.apply(operator.call, IMPORTED, expected, given))
    return False
