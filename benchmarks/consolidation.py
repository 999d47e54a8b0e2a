"""Measures how the CPU time of consolidation grows with the number of notes.

python -m benchmarks.consolidation
"""

import time
from collections.abc import Callable

from localrl.chat.tool_calls import assistant_message
from localrl.envs.household.world import perceive
from localrl.harness.consolidation import consolidate
from localrl.harness.experience import Experience
from localrl.recipe.harness import HarnessSettings
from localrl.records import Action, Episode, Task, Turn

SIZES, REPEATS = (1000, 10_000), 5


def noting(notes: list[str]) -> Episode:
    """It also sees a mug, so that the notes are checked against a sighting."""
    turns = [Turn(assistant_message(""), Action.harness_call("note", note), "Noted.", harness=True) for note in notes]
    look = Turn(assistant_message(""), Action.command("go desk"), "At the desk: mug.")
    return Episode(Task("task", "wash"), 1, opening="House 1. Wash the mug.", turns=[*turns, look], ending="lost")


WORKLOADS: dict[str, Callable[[int], list[Episode]]] = {
    "advice, one an episode": lambda size: [noting([f"Remember lesson {n}"]) for n in range(size)],
    "places, one an episode": lambda size: [noting([f"item{n} is at shelf"]) for n in range(size)],
    "places, in one episode": lambda size: [noting([f"item{n} is at shelf" for n in range(size)])],
}


def consolidated(episodes: list[Episode], notes: int) -> Experience:
    """Into a store with room for all."""
    return consolidate(Experience(), episodes, perceive, HarnessSettings(capacity=2 * notes))


def seconds(episodes: list[Episode], notes: int) -> float:
    started = time.process_time()
    consolidated(episodes, notes)
    return time.process_time() - started


if __name__ == "__main__":
    for name, workload in WORKLOADS.items():
        few, many = (min(seconds(workload(size), size) for _ in range(REPEATS)) for size in SIZES)
        print(f"{name}: {few:.3f} s for {SIZES[0]:,} notes, {many:.3f} s for {SIZES[1]:,}: {many / few:.1f} times")
