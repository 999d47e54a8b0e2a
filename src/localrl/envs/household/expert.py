"""A scripted teacher that plans, recalls and checks as a careful large model does, and never repeats a call.

Under a scaffold, it makes the harness calls that the scaffold names, and no others.
"""

import re
from random import Random

from localrl.envs.household.world import PLACES, Errand, perceive
from localrl.envs.protocol import Expert
from localrl.records import Action, Episode

_PLANS = 0.7
"""The chance that it commits to a subgoal before starting on it."""
_DOUBLE_CHECKS = 0.35
"""The chance that it recalls what it was told, or tracks what it has just picked up."""


def expert(episode: Episode, rng: Random) -> Expert:
    errand = Errand.read(episode.opening)
    assert errand is not None
    item, scaffold = errand.item, episode.guidance.get("scaffold", "").lower()

    def allowed(name: str) -> bool:
        return not scaffold or name in re.findall(r"\w+", scaffold)

    def perhaps(chance: float, steps_needed: int, name: str, text: str) -> Expert:
        if rng.random() < chance and episode.steps_left > steps_needed and allowed(name):
            yield Action.harness_call(name, text)

    yield from perhaps(_PLANS, 5, "commit", f"find {item}")
    expected = errand.told
    if expected:
        yield from perhaps(_DOUBLE_CHECKS, 4, "recall", item)
    elif allowed("recall"):
        recalled = re.search(rf"\b{item} is at (\w+)", (yield Action.harness_call("recall", item)))
        expected = recalled[1] if recalled and recalled[1] in PLACES else ""

    first = PLACES.index(expected or rng.choice(PLACES))
    for place in PLACES[first:] + PLACES[:first]:
        if item in perceive((yield Action.command(f"go {place}"))).contents[place]:
            break
    yield Action.command(f"take {item}")
    if place != expected:
        yield from perhaps(1, 2, "note", f"{item} is at {place}")
    yield from perhaps(_DOUBLE_CHECKS, 2, "track", item)
    yield from perhaps(_PLANS, 2, "commit", f"{errand.kind} {item}")
    yield Action.command(f"go {errand.destination}")
    yield Action.command(f"{errand.kind} {item}")
