"""This episode's subgoals. Committing to one marks the one before it done."""

from dataclasses import dataclass, field

from localrl.harness.words import gist


@dataclass
class Progress:
    """The agent's subgoals, which `commit` updates."""

    done: list[str] = field(default_factory=list)
    current: str = ""
    planned: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """Only a person writes these two, in a served workspace's file."""

    def commit(self, subgoal: str) -> bool:
        """Returns whether anything changed. An empty subgoal closes the current one, and an old one is reopened."""
        if gist(subgoal) == gist(self.current):
            return False
        self.done = [goal for goal in (*self.done, self.current) if goal and gist(goal) != gist(subgoal)]
        self.planned = [goal for goal in self.planned if gist(goal) != gist(subgoal)]
        self.current = subgoal
        return True

    def summary(self) -> str:
        lists = {"Done": self.done, "Now": [self.current] if self.current else [], "Next": self.planned}
        parts = [f"{title}: {'; '.join(goals)}." for title, goals in lists.items() if goals]
        return " ".join(parts + self.remarks) or "No subgoals yet."
