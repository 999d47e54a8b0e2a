"""Small jobs on files. Their tests read files, and run nothing of the agent's."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from localrl.envs.terminal.jobs import Contents, text_file
from localrl.records import Action

_NAMES = ("ada", "bo", "cleo", "dev", "eli", "fay", "gus", "hana", "ivo", "jun", "kit", "lena", "milo", "noor")
_LEVELS = ("INFO", "WARN", "ERROR", "DEBUG")
_TEST = """\
cd /tests/expected
score=1
for file in $(find . -type f); do
  [ -f "/app/$file" ] && [ "$(cat "$file")" = "$(cat "/app/$file")" ] || score=0
done
for file in $(cat /tests/gone); do
  [ ! -e "/app/$file" ] || score=0
done
echo $score > /logs/verifier/reward.txt
"""


class Chore(NamedTuple):
    """A generated shell task, with its files before and after, and a command that solves it."""

    instruction: str
    before: dict[str, str]
    after: dict[str, str]
    """Every file that must then be there. The others of `before` must be gone."""
    look: str
    command: str


def _lines(items: list[str]) -> str:
    return "".join(f"{item}\n" for item in items)


def _count_lines(rng: Random) -> Chore:
    level, log, out = rng.choice(_LEVELS), f"{rng.choice(_NAMES)}.log", rng.choice(("count.txt", "total.txt"))
    lines = [f"{rng.choice(_LEVELS)} job {rng.randint(1, 99)}" for _ in range(rng.randint(20, 60))]
    files, count = {log: _lines(lines)}, sum(line.startswith(level) for line in lines)
    instruction = f"Write the number of {level} lines in {log} to {out}."
    return Chore(instruction, files, files | {out: f"{count}\n"}, f"head -3 {log}", f"grep -c {level} {log} > {out}")


def _sum_column(rng: Random) -> Chore:
    columns, table = rng.sample(("price", "count", "weight", "hours"), 3), rng.choice(("sales.csv", "stock.csv"))
    rows, index = [[rng.randint(1, 99) for _ in columns] for _ in range(rng.randint(8, 30))], rng.randrange(3)
    files = {table: _lines([",".join(columns), *(",".join(map(str, row)) for row in rows)])}
    after = files | {"sum.txt": f"{sum(row[index] for row in rows)}\n"}
    command = f"awk -F, 'NR > 1 {{s += ${index + 1}}} END {{print s}}' {table} > sum.txt"
    return Chore(
        f"Write the sum of the {columns[index]} column of {table} to sum.txt.",
        files,
        after,
        f"head -2 {table}",
        command,
    )


def _rename(rng: Random) -> Chore:
    old, new, other = rng.sample(("txt", "md", "dat", "bak", "cfg"), 3)
    names = rng.sample(_NAMES, rng.randint(3, 6))
    before, after = (
        {f"{name}.{end if i else other}": f"{name}\n" for i, name in enumerate(names)} for end in (old, new)
    )
    command = f'for f in *.{old}; do mv "$f" "${{f%.{old}}}.{new}"; done'
    return Chore(f"Give every .{old} file the ending .{new}.", before, after, "ls", command)


def _set_option(rng: Random) -> Chore:
    values = {
        key: rng.randint(1, 500) for key in rng.sample(("port", "retries", "timeout", "max_retries", "workers"), 4)
    }
    key, value, path = rng.choice(list(values)), rng.randint(501, 999), f"{rng.choice(_NAMES)}.conf"
    before, after = ({path: _lines([f"{k} = {v}" for k, v in (values | more).items()])} for more in ({}, {key: value}))
    command = f"sed -i 's/^{key} = .*/{key} = {value}/' {path}"
    return Chore(f"Set {key} to {value} in {path}, and change nothing else.", before, after, f"cat {path}", command)


def _sort_unique(rng: Random) -> Chore:
    names, source = rng.choices(_NAMES, k=rng.randint(12, 30)), rng.choice(("guests.txt", "users.txt", "names.txt"))
    files = {source: _lines(names)}
    instruction = f"Write the lines of {source} to sorted.txt, in order and each once."
    after = files | {"sorted.txt": _lines(sorted(set(names)))}
    return Chore(instruction, files, after, f"head -3 {source}", f"sort -u {source} > sorted.txt")


def _delete(rng: Random) -> Chore:
    doomed, other = rng.sample(("tmp", "bak", "log", "old"), 2)
    names = enumerate(rng.sample(_NAMES, 6))
    files = {f"{rng.choice(('', 'a/', 'b/c/'))}{name}.{doomed if i % 2 else other}": f"{name}\n" for i, name in names}
    after = {name: text for name, text in files.items() if not name.endswith(doomed)}
    command = f"find . -name '*.{doomed}' -delete"
    return Chore(f"Delete every .{doomed} file, at any depth.", files, after, "find . -type f | sort", command)


def _find_file(rng: Random) -> Chore:
    names = rng.sample(_NAMES, 6)
    codes = dict(zip((f"{name}.txt" for name in names), rng.sample(range(1000, 9999), 6), strict=True))
    files, wanted = {name: f"ticket {code}\n" for name, code in codes.items()}, rng.choice(list(codes))
    instruction = f"Write the name of the file that mentions ticket {codes[wanted]} to found.out."
    command = f"grep -l 'ticket {codes[wanted]}' *.txt > found.out"
    return Chore(instruction, files, files | {"found.out": f"{wanted}\n"}, "ls", command)


CHORES: tuple[Callable[[Random], Chore], ...] = (
    _count_lines,
    _sum_column,
    _rename,
    _set_option,
    _sort_unique,
    _delete,
    _find_file,
)


def chore(family: int, rng: Random) -> tuple[str, Contents]:
    drawn = CHORES[family](rng)
    tests = {f"expected/{name}": text for name, text in drawn.after.items()}
    tests |= {"test.sh": _TEST, "gone": _lines([name for name in drawn.before if name not in drawn.after])}
    files, checks = ({name: text_file(text) for name, text in part.items()} for part in (drawn.before, tests))
    moves = [Action("shell", {"command": command}) for command in (drawn.look, drawn.command)]
    return drawn.instruction, Contents(files, checks, moves=moves)
