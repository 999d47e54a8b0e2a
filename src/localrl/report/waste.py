"""Which harness calls were wasted, and why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Literal

from localrl.records import Episode, Turn

Reason = Literal["useless", "task_needs_none", "needless"]


def reason(episode: Episode, turn: Turn) -> Reason | None:
    """The first that applies. Hindsight is last, so that the other two count alike whether or not it was measured."""
    if not turn.harness:
        return None
    if turn.useless:
        return "useless"
    if episode.task.needed_calls == 0:
        return "task_needs_none"
    return "needless" if turn.needless else None


@dataclass(frozen=True)
class Waste:
    """Counts of harness calls. A wasted one is counted once, under its `reason`."""

    calls: int = 0
    useless: int = 0
    task_needs_none: int = 0
    needless: int = 0
    measured: int = 0
    """The calls that hindsight gave a value."""
    tasks_of_known_need: int = 0

    @classmethod
    def of(cls, episode: Episode) -> "Waste":
        """An episode that could not be played counts for nothing, as in the scores."""
        if episode.failed:
            return cls()
        reasons = Counter(reason(episode, turn) for turn in episode.turns)
        return cls(
            calls=episode.harness_calls,
            useless=reasons["useless"],
            task_needs_none=reasons["task_needs_none"],
            needless=reasons["needless"],
            measured=sum(turn.needless or turn.value is not None for turn in episode.turns),
            tasks_of_known_need=int(episode.task.needed_calls is not None),
        )

    @property
    def wasted(self) -> int:
        return self.useless + self.task_needs_none + self.needless


def total(parts: Iterable[Waste | None]) -> Waste | None:
    """None if any part is unknown, or there is none."""
    each = list(parts)
    if not each or None in each:
        return None
    return Waste(*(sum(getattr(part, field.name) for part in each) for field in fields(Waste)))
