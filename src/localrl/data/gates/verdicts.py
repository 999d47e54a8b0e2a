"""What the gates find."""

from dataclasses import dataclass, field
from typing import Literal

CHECKS = ("goal", "instructions", "tool_use", "evidence", "recovery", "termination")
RESULTS = ("not evaluated", "pass", "warn", "fail")
"""Of two findings, the later in this order stands."""
GATES = ("duplicate", "overlap", "structure", "meaning", "labels")
BY_RULE, BY_MODEL = "rule", "model-labelled"


@dataclass(frozen=True)
class GateFinding:
    """The result of one check on a conversation, by a rule or by a model."""

    result: str = "not evaluated"
    reason: str = ""
    by: str = BY_RULE


@dataclass(frozen=True)
class Structure:
    """How much of a conversation is well formed."""

    outcome: Literal["whole", "partly usable", "quarantined"]
    sound: int
    """How many of its first messages can be used."""
    defect: str = ""
    reason: str = ""


@dataclass(frozen=True)
class GoalSpan:
    """A run of turns with one goal."""

    start: int
    """The index of its first message."""
    scene: str
    goal: str
    outcome: str
    """`reached`, `failed` or `unknown`."""
    by: str = BY_RULE


@dataclass
class GateVerdict:
    """Everything that the gates found about one row."""

    file: str
    row: int
    id: str = ""
    gate: str | None = None
    """The one that rejected it."""
    reason: str = ""
    structure: Structure | None = None
    meaning: dict[str, list[GateFinding]] = field(default_factory=dict)
    labels: list[GoalSpan] = field(default_factory=list)
    judge: str | None = None

    def reject(self, gate: str, reason: str) -> None:
        if self.gate is None:
            self.gate, self.reason = gate, reason

    def result(self, check: str) -> GateFinding:
        return max(self.meaning[check], key=lambda finding: RESULTS.index(finding.result))
