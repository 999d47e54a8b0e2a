"""A scripted teacher that plans, recalls and checks as a careful large model does, and never repeats a call.

Under a scaffold, it makes the harness calls that the scaffold names, and no others.
"""

import re
from random import Random

from localrl.envs.household.world import PLACES, Errand, perceive, read_command
from localrl.envs.protocol import HAND, Expert
from localrl.records import ACT, Action, Episode

_PLANS = 0.7
"""The chance that it commits to a subgoal before starting on it."""
_DOUBLE_CHECKS = 0.35
"""The chance that it recalls what it was told, or tracks what it has just picked up."""
_BEST, _GUESS, _HARMLESS, _WRONG = 9, 5, 3, 0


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


def rate(episode: Episode, action: Action) -> int:
    """How the expert rates any action at any point of an episode, from what has been seen in it."""
    errand = Errand.read(episode.opening)
    assert errand is not None
    item, at, place, asked, searched = errand.item, "", errand.told, False, set[str]()
    held = ""
    for turn in episode.turns:
        if turn.harness:
            asked |= bool(turn.action and _asks_for(turn.action, item))
            place = place or _recalled(turn.observation, item, searched)
            continue
        parsed = perceive(turn.observation)
        at = parsed.at or at
        for where, items in parsed.contents.items():
            searched.add(where)
            place = where if item in items else "" if place == where else place
        for moved, where in parsed.moved.items():
            held, place = moved if where == HAND else "", where if moved == item else place

    if action.name != ACT:
        return _BEST if not place and not asked and _asks_for(action, item) else _HARMLESS
    verb, thing = read_command(action)
    if held == item:
        best = (errand.kind, item) if at == errand.destination else ("go", errand.destination)
    elif held:
        best = ("put", held)
    elif place:
        best = ("take", item) if at == place else ("go", place)
    elif verb == "go" and thing in PLACES and thing not in searched:
        return _BEST if asked else _GUESS
    else:
        return _WRONG
    return _BEST if (verb, thing) == best else _WRONG


def _asks_for(action: Action, item: str) -> bool:
    return action.name == "recall" and item in (action.argument.lower().split() or [item])


def _recalled(answer: str, item: str, searched: set[str]) -> str:
    match = re.search(rf"\b{item} is at (\w+)", answer)
    return match[1] if match and match[1] in PLACES and match[1] not in searched else ""
