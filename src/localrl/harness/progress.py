"""This episode's subgoals. Committing to one marks the one before it done."""

from localrl.harness.words import keywords


class Progress:
    def __init__(self) -> None:
        self._done: list[str] = []
        self._current = ""

    def commit(self, subgoal: str) -> bool:
        """Returns whether anything changed. An empty subgoal closes the current one, and an old one is reopened."""
        if keywords(subgoal) == keywords(self._current):
            return False
        self._done = [goal for goal in (*self._done, self._current) if goal and keywords(goal) != keywords(subgoal)]
        self._current = subgoal
        return True

    def summary(self) -> str:
        parts = [f"Done: {'; '.join(self._done)}."] if self._done else []
        parts += [f"Now: {self._current}."] if self._current else []
        return " ".join(parts) or "No subgoals yet."
