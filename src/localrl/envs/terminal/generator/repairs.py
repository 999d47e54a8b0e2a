"""A small function with one wrong line."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from localrl.envs.terminal.jobs import Contents, FunctionTests, text_file
from localrl.records import Action

_MODULES = ("utils", "helpers", "core", "logic", "calc", "common", "rules", "lib")
_WORDS = ("oak", "River", "stone", "Ember", "a", "lantern", "fig", "Quartz", "moss", "it", "harbour", "Owl")
_CASES = 12


def _numbers(rng: Random) -> list[int]:
    return [rng.randint(-9, 12) for _ in range(rng.randint(3, 8))]


def _sentence(rng: Random) -> str:
    return " ".join(rng.choices(_WORDS, k=rng.randint(2, 6)))


def _number(rng: Random) -> int:
    return rng.randint(0, 25)


class Function(NamedTuple):
    """A template of a function and its possible bugs. `K` stands for a number that each task draws."""

    names: str
    parameter: str
    purpose: str
    body: str
    bugs: list[tuple[str, str]]
    draw: Callable[[Random], Any]


FUNCTIONS = (
    Function(
        "count_above count_large tally_over",
        "numbers",
        "how many numbers are greater than K",
        "return sum(1 for n in numbers if n > K)",
        [("n > K", "n >= K"), ("n > K", "n < K"), ("sum(1 ", "sum(n ")],
        _numbers,
    ),
    Function(
        "top largest best_few",
        "numbers",
        "the K largest numbers, largest first",
        "ordered = sorted(numbers, reverse=True)\nreturn ordered[:K]",
        [("=True", "=False"), ("[:K]", "[K:]"), ("[:K]", "[:K + 1]")],
        _numbers,
    ),
    Function(
        "sum_to triangle add_up",
        "n",
        "K plus the sum of the numbers from 1 to n",
        "total = K\nfor i in range(1, n + 1):\n    total += i\nreturn total",
        [("n + 1", "n"), ("+= i", "= i"), ("+= i", "-= i")],
        _number,
    ),
    Function(
        "clamp limit bound",
        "numbers",
        "the numbers, each held between 0 and K",
        "return [min(max(n, 0), K) for n in numbers]",
        [("min(max(", "max(min("), ("n, 0", "n, 1"), ("max(n, 0)", "abs(n)")],
        _numbers,
    ),
    Function(
        "long_words keep_long wordy",
        "text",
        "the words that have at least K letters",
        "words = text.split()\nreturn [w for w in words if len(w) >= K]",
        [(">= K", "> K"), (">= K", "<= K"), ("split()", "split(',')")],
        _sentence,
    ),
    Function(
        "chunks batches pieces",
        "items",
        "the items in lists of K, of which the last may be shorter",
        "return [items[i:i + K] for i in range(0, len(items), K)]",
        [("i + K]", "i + K - 1]"), ("range(0,", "range(1,"), ("i:i + K", "i:K")],
        _numbers,
    ),
    Function(
        "multiples divisible select",
        "numbers",
        "the numbers that are multiples of K",
        "return [n for n in numbers if n % K == 0]",
        [("== 0", "!= 0"), ("n % K", "n // K"), ("== 0", "== 1")],
        _numbers,
    ),
    Function(
        "shorten abbreviate stems",
        "text",
        "the first K letters of each word, in upper case, joined by hyphens",
        "parts = [w[:K].upper() for w in text.split()]\nreturn '-'.join(parts)",
        [("upper", "lower"), ("'-'", "' '"), ("[:K]", "[K:]")],
        _sentence,
    ),
    Function(
        "rotate shift roll",
        "items",
        "the items with the first K moved to the end",
        "return items[K:] + items[:K]",
        [("items[K:] + items[:K]", "items[:K] + items[K:]"), ("items[K:] + items[:K]", "items[-K:] + items[:-K]")],
        _numbers,
    ),
    Function(
        "pages boxes trips",
        "n",
        "how many groups of K it takes to hold n things",
        "return (n + K - 1) // K",
        [("(n + K - 1)", "n"), (" - 1)", ")"), ("// K", "% K")],
        _number,
    ),
    Function(
        "running_total balances cumulate",
        "numbers",
        "the total after each number, starting from K",
        "total, totals = K, []\nfor n in numbers:\n    total += n\n    totals.append(total)\nreturn totals",
        [("+= n", "= n"), ("append(total)", "append(n)"), ("= K,", "= 0,")],
        _numbers,
    ),
)


def repair(family: int, rng: Random) -> tuple[str, Contents]:
    """The hidden tests hold more cases than the one that is shown, so answering that one alone fails."""
    function, k = FUNCTIONS[family], str(rng.randint(2, 5))
    name, module = rng.choice(function.names.split()), rng.choice(_MODULES)
    right, wrong = (text.replace("K", k) for text in rng.choice(function.bugs))
    head = f'def {name}({function.parameter}):\n    """Returns {function.purpose.replace("K", k)}."""\n'
    lines = [f"    {line}" for line in function.body.replace("K", k).split("\n")]
    (good,) = (line for line in lines if right in line)
    bad, source = good.replace(right, wrong), head + "".join(f"{line}\n" for line in lines)
    broken = source.replace(good, bad)

    mended, faulty = (_compiled(text, name) for text in (source, broken))
    failing: list[Any] = []
    cases: list[Any] = []
    while len(failing) < 3 or len(cases) < _CASES or len({repr(mended(case)) for case in cases}) < 2:
        cases.append(case := function.draw(rng))
        failing += [case] if mended(case) != faulty(case) and case not in failing else []
    tests = "\n".join(f"assert {name}({case!r}) == {mended(case)!r}" for case in cases)
    call, path = f"{name}({failing[0]!r})", f"{module}.py"
    moves = [
        Action("view", {"path": path}),
        Action("edit", {"path": path, "new": good.strip(), "old": bad.strip()}),
        Action("shell", {"command": f'python -c "from {module} import {name}; print({call})"'}),
    ]
    instruction = f"{call} returns {faulty(failing[0])!r}, and should return {mended(failing[0])!r}. Fix it."
    return instruction, Contents({path: text_file(broken)}, FunctionTests(path, [name], tests), moves=moves)


def _compiled(source: str, name: str) -> Callable[[Any], Any]:
    names: dict[str, Callable[[Any], Any]] = {}
    exec(source, names)
    return names[name]
