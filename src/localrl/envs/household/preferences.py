"""How the expert rates any action at any point of an episode, from what has been seen in it."""

import re

from localrl.envs.household.world import PLACES, Errand, perceive, read_command
from localrl.envs.protocol import HAND
from localrl.records import ACT, Action, Episode

_BEST, _GUESS, _HARMLESS, _WRONG = 9, 5, 3, 0


def rate(episode: Episode, action: Action) -> int:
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
