"""The household's houses and tasks.

Each house keeps its own random layout, so where an item is cannot be guessed, and an episode is too short to look
everywhere. One `recall` settles it if an earlier episode saw the item. Every other call is waste when the whole
history is in view, and so is `recall` when the errand says where the item is.
"""

from itertools import product
from random import Random

from localrl.envs.household import world
from localrl.envs.household.expert import expert, rate
from localrl.envs.protocol import Environment, tasks_of
from localrl.recipe.environments import HouseholdSettings
from localrl.records import Task, derive_seed

_SHARE_TOLD = 0.25


class Household(Environment):
    """The built-in environment of short errands in seeded houses."""

    is_instant = True
    instructions = world.INSTRUCTIONS
    perceive = staticmethod(world.perceive)
    expert = staticmethod(expert)
    rate = staticmethod(rate)
    reversible = ("go", "take", "put")

    def __init__(self, settings: HouseholdSettings) -> None:
        self.max_steps = settings.max_steps
        self._set_aside = settings.validation_tasks
        self._layouts: dict[int, dict[str, str]] = {}
        self._errands: dict[str, world.Errand] = {}
        self._splits: dict[str, list[Task]] = {"train": [], "seen": [], "unseen": []}
        for house in range(1, 2 * settings.houses + 1):
            self._furnish(house, house <= settings.houses, Random(derive_seed("household", settings.seed, house)))
        for split, tasks in self._splits.items():
            Random(derive_seed(split, settings.seed)).shuffle(tasks)

    def tasks(self, split: str) -> list[Task]:
        return tasks_of(split, self._splits.__getitem__, self._set_aside)

    def start(self, task: Task) -> world.House:
        errand = self._errands[task.id]
        return world.House(errand, self._layouts[errand.house])

    def _furnish(self, house: int, seen: bool, rng: Random) -> None:
        layout = self._layouts[house] = {item: rng.choice(world.PLACES) for item in world.ITEMS}
        held_out = {item: rng.choice(world.KINDS) for item in world.ITEMS}
        for item, kind in product(world.ITEMS, world.KINDS):
            elsewhere = rng.choice([place for place in world.PLACES if place != layout[item]])
            told = layout[item] if rng.random() < _SHARE_TOLD else ""
            task = Task(f"house-{house}/{kind}-{item}", kind, needed_calls=int(not told) if seen else None)
            self._errands[task.id] = world.Errand(house, kind, item, world.APPLIANCES.get(kind, elsewhere), told)
            self._splits["unseen" if not seen else "seen" if held_out[item] == kind else "train"].append(task)
