"""An evaluation task has leaked if one message holds most of each of its lines.

By lines, because tasks in one room differ in a single one. "Most" is by count and also by weight, where a run of
words weighs the less the more tasks have it, because tasks of one form differ in a few words.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from localrl.chat.tool_calls import calls_in
from localrl.records import Message

_FEWEST_SHARING, _SHARING = 5, 0.1
"""What this many tasks have, and this share of them, tells none apart."""
_Line = dict[str, float]
"""Weights of runs, which add up to 1."""
RUN = 3
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[-+*/<>=]")
"""Chinese and Japanese have no spaces, so each character is one."""


class Overlap:
    """An index of held-out tasks, which finds them in training conversations."""

    def __init__(self, tasks: Mapping[str, str], share: float) -> None:
        self._share = share
        common, texts = max(_FEWEST_SHARING, _SHARING * len(tasks)), Counter(tasks.values())
        lines = {text: {line: runs for line in text.split("\n") if (runs := runs_of(line))} for text in texts}
        with_line = Counter(line for own in lines.values() for line in own)
        with_run = Counter(run for own in lines.values() for run in set().union(*own.values()))
        self._lines: dict[str, list[_Line]] = {}
        self._holders: defaultdict[str, list[str]] = defaultdict(list)
        self._short: dict[str, str] = {}
        for name, text in tasks.items():
            if texts[text] >= common or not lines[text]:
                continue
            if (whole := min(runs_of(text))).count(" ") < RUN - 1:  # Any message might hold so little.
                self._short[whole] = name
                continue
            telling = [runs for line, runs in lines[text].items() if with_line[line] < common] or lines[text].values()
            self._add(name, [_weighted(runs, with_run) for runs in telling])
        self._sizes = {run.count(" ") + 1 for own in self._lines.values() for line in own for run in line}

    def _add(self, name: str, lines: list[_Line]) -> None:
        """A leak must have one of a line's heaviest runs, so only those are looked up."""
        self._lines[name], left = lines, 1.0
        for run, weight in sorted(max(lines, key=len).items(), key=lambda pair: (-pair[1], pair[0])):
            self._holders[run].append(name)
            if (left := left - weight) < self._share - 1e-9:
                return

    def leak_in(self, messages: Sequence[Message]) -> str:
        for number, message in enumerate(messages if self._lines or self._short else (), 1):
            text = text_of(message)
            runs = set[str]().union(*(runs_of(text, size) for size in self._sizes))
            named = dict.fromkeys(name for run in sorted(runs & self._holders.keys()) for name in self._holders[run])
            leaked = [name for name in named if all(self._holds(runs, line) for line in self._lines[name])]
            if self._short and message["role"] == "user":
                leaked += [self._short[run] for run in runs_of(text) if run in self._short]
            if leaked:
                return f"message {number} holds the evaluation task {leaked[0]}"
        return ""

    def _holds(self, runs: set[str], line: _Line) -> bool:
        held = [weight for run, weight in line.items() if run in runs]
        return min(sum(held), len(held) / len(line)) >= self._share - 1e-9


def _weighted(runs: set[str], tasks_with: Counter[str]) -> _Line:
    total = sum(1 / tasks_with[run] for run in runs)
    return {run: 1 / tasks_with[run] / total for run in runs}


def runs_of(text: str, size: int = RUN) -> set[str]:
    """A text's word n-grams, which ignore case, spacing and most punctuation. A shorter text is one."""
    words = _WORD.findall(text.lower())
    return {" ".join(words[start : start + size]) for start in range(max(len(words) - size + 1, bool(words)))}


def text_of(message: Message) -> str:
    calls = (f"{c.name} {json.dumps(c.arguments, sort_keys=True, ensure_ascii=False)}" for c in calls_in(message))
    return "\n".join([message["content"], *calls])
