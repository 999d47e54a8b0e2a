"""A returns desk. The right answer depends on both the kind of item and its state, and no prompt gives the rule."""

import random
from collections.abc import Generator
from typing import Any

ITEMS = {
    "food": ("cheese", "bread", "coffee", "chocolate", "honey", "rice"),
    "electronics": ("laptop", "phone", "camera", "printer", "radio", "tablet"),
    "clothes": ("jacket", "shirt", "dress", "scarf", "sweater", "coat"),
}
STATES = {
    "damaged": ("damaged", "crushed", "ruined"),
    "unopened": ("unopened", "sealed", "untouched"),
    "used": ("used", "opened", "tried"),
}
RULE = {
    "food": {"damaged": "refund", "unopened": "refuse", "used": "refuse"},
    "electronics": {"damaged": "replace", "unopened": "refund", "used": "refuse"},
    "clothes": {"damaged": "replace", "unopened": "refund", "used": "replace"},
}


class Environment:
    """Look the order up, then settle it."""

    def reset(self, **kwargs: Any) -> str:
        kind, state = random.choice(list(ITEMS)), random.choice(list(STATES))
        self.record = f"{random.choice(ITEMS[kind])}, {random.choice(STATES[state])}"
        self.right, self.chosen, self.done = RULE[kind][state], "", False
        return f"I am returning order {random.randint(100, 999)}."

    def look_up(self) -> str:
        """See the item and its state."""
        return self.record

    def refund(self) -> str:
        """Pay back."""
        return self._settle("refund")

    def replace(self) -> str:
        """Send another."""
        return self._settle("replace")

    def refuse(self) -> str:
        """Say no."""
        return self._settle("refuse")

    def get_reward(self) -> float:
        return float(self.chosen == self.right)

    def _settle(self, choice: str) -> str:
        self.chosen, self.done = choice, True
        return "Closed."


def teacher(task: str) -> Generator[tuple[str, dict[str, Any]], str, None]:
    """It shows the form of the calls, and settles at random."""
    yield "look_up", {}
    yield random.Random(task).choice(["refund", "replace", "refuse"]), {}
