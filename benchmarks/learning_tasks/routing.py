"""A returns desk. A return goes to the department that sold the item, and no prompt says which that is."""

import random
from collections.abc import Generator
from typing import Any

ITEMS = {
    "groceries": "cheese bread coffee chocolate honey rice pasta yogurt cereal olives sausage lemons",
    "electronics": "laptop phone camera printer radio tablet monitor router keyboard headphones charger television",
    "clothing": "jacket shirt dress scarf sweater coat jeans socks gloves skirt pajamas hat",
    "furniture": "sofa table chair wardrobe desk bookcase stool bed dresser bench armchair cabinet",
}


class Environment:
    """Pass the return to its department."""

    def reset(self, **kwargs: Any) -> str:
        self.right, self.chosen, self.done = random.choice(list(ITEMS)), "", False
        return f"Order {random.randint(100, 999)}: I am returning the {random.choice(ITEMS[self.right].split())}."

    def groceries(self) -> str:
        """Pass it on."""
        return self._pass_to("groceries")

    def electronics(self) -> str:
        """Pass it on."""
        return self._pass_to("electronics")

    def clothing(self) -> str:
        """Pass it on."""
        return self._pass_to("clothing")

    def furniture(self) -> str:
        """Pass it on."""
        return self._pass_to("furniture")

    def get_reward(self) -> float:
        return float(self.chosen == self.right)

    def _pass_to(self, department: str) -> str:
        self.chosen, self.done = department, True
        return "Closed."


def teacher(task: str) -> Generator[tuple[str, dict[str, Any]], str, None]:
    """It shows the form of a call, and picks a department at random."""
    yield random.Random(task).choice(list(ITEMS)), {}
