"""What experience is made of."""

import re
from dataclasses import dataclass
from typing import Literal

from localrl.files import fingerprint
from localrl.harness.words import gist, keywords
from localrl.recipe.scaffold import Scaffold

Kind = Literal["hint", "skill", "mistake", "note", "solution"]
Key = tuple[str, ...]
_CLAIM = re.compile(r"(?:the )?(\w+)(?: \d+)? (?:is|was) (?:in|on|at) (?:the )?(\w+)(?: \d+)?\.?")


@dataclass(frozen=True)
class Entry:
    """One item of experience: a hint, a skill, a mistake, a note or a solution."""

    kind: Kind
    scope: str
    """The world that it is about. Empty means any, and then a hint is a tendency and not a fact."""
    subject: str
    """An item for a hint, a kind of task for a skill or a mistake, and a task's id for a solution."""
    text: str = ""
    place: str = ""
    hits: int = 1
    misses: int = 0
    updated: int = 0
    """The consolidation that last supported it."""
    uses: int = 0
    wins: int = 0
    """The training episodes that were shown it, and how many of those were won."""

    @classmethod
    def note(cls, scope: str, text: str) -> "Entry":
        """One that says where an item is can be checked against sightings."""
        claim = _CLAIM.fullmatch(text.lower())
        subject, place = claim.groups() if claim else ("", "")
        return cls("note", scope, subject, text, place)

    @property
    def key(self) -> Key:
        """A store has one entry for each key, in their order. Every wording of a note has its own."""
        if self.kind == "note":
            return self.kind, self.scope, self.subject, " ".join(keywords(self.text)), self.text
        detail = self.text.partition("'")[2].partition(" ")[0] if self.kind == "mistake" else self.place
        return self.kind, self.scope, self.subject, detail

    @property
    def meaning(self) -> Key:
        """What a model writes is merged into an entry with the same meaning."""
        if self.kind == "note" and not self.place:
            return self.kind, self.scope, self.subject, gist(self.text)
        return self.key[:4]

    @property
    def id(self) -> str:
        """It outlasts a rewording. Notes with the same keywords are found together, and share it."""
        return fingerprint(self.key[:4])

    @property
    def line(self) -> str:
        return f"{self.subject} is at {self.place}" if self.kind == "hint" else self.text

    @property
    def confidence(self) -> float:
        return self.hits / (self.hits + self.misses + 2)

    @property
    def helpfulness(self) -> float:
        """Its rate of wins, shrunk toward 0. What has only been there for losses is below what has not been tried."""
        return self.wins / (self.uses + 2) if self.wins else -self.uses


@dataclass(frozen=True)
class BestScaffold:
    """The best scaffold for a kind of task. None is playing without one."""

    scaffold: Scaffold | None = None
    lead: float = 0.0
    """By how much reward it has beaten its challengers, with older margins counting for less."""
