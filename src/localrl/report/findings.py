"""What the page says in words, and the shares that it is based on."""

from dataclasses import dataclass

from localrl.report.figures import Row, mean, numbers


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    advice: str
    """In both texts, settings and commands are between backticks."""
    problem: bool = True
    """Otherwise it only explains something that may look like one."""


def share_of_replies(rows: list[Row], key: str) -> float:
    """A row holds means over its episodes."""
    some, replies = (sum(mean([row], name) * mean([row], "episodes") for row in rows) for name in (key, "steps"))
    return some / (replies or 1)


def share_of_episodes(rows: list[Row], *endings: str) -> float:
    """Of those that were played to an end."""
    return sum(sum(numbers(rows, "endings", name)) for name in endings) / (sum(numbers(rows, "episodes")) or 1)


def steps_of(rows: list[Row]) -> str:
    first, last = rows[0]["step"], rows[-1]["step"]
    return f"step {first}" if first == last else f"steps {first} to {last}"
