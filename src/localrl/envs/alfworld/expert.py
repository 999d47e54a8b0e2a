"""A scripted teacher for ALFWorld. It searches the room as a player must, helped by what it can recall.

It plants the mistakes that small models make most, so that they learn to go on after "Nothing happens".
"""

import re
from collections.abc import Generator
from random import Random

from localrl.envs.alfworld.text import THING, perceive
from localrl.envs.protocol import Expert, Mistake
from localrl.records import Action, Episode

_TREATMENTS = {
    r"^clean |\ba clean ": ("clean", "sinkbasin"),
    r"^heat |\ba hot ": ("heat", "microwave"),
    r"^cool |\ba cool ": ("cool", "fridge"),
}
_SEARCHED_LAST = ("cabinet", "drawer", "fridge", "microwave", "safe", "stoveburner", "toaster")
_PLANS = 0.7
_DOUBLE_CHECKS = 0.35
_IMAGINES = 0.12
"""The chance that it takes an item from a place that has none."""
_MISNUMBERS = 0.06
_STEPS_TO_SPARE = 15
"""With fewer left, it makes no mistake."""


def expert(episode: Episode, rng: Random) -> Expert:
    goal, player = perceive(episode.opening).goal, _Player(episode, rng)
    if match := re.fullmatch(r"(?:look at|examine the) (\w+) (?:under|with) the (\w+)", goal):
        if (yield from player.fetch(match[1])) and (lamp := (yield from player.find(match[2]))):
            yield Action.command(f"use {lamp}")
    elif match := re.fullmatch(r".*?(\w+)(?: and put (?:it|them))? (?:in|on) (\w+)", goal):
        for _ in range(2 if " two " in goal else 1):
            if item := (yield from player.fetch(match[1])):
                yield from player.treat(item, goal)
                yield from player.deliver(item, match[2])


def _kind(thing: str) -> str:
    return thing.partition(" ")[0]


def _unsearched(answer: str) -> list[str]:
    return re.findall(THING, answer.partition("Not searched:")[2])


class _Player:
    def __init__(self, episode: Episode, rng: Random) -> None:
        self._episode = episode
        self._places = perceive(episode.opening).places
        self._rng = rng
        self._at = self._delivered = ""
        self._closed = False
        self._seen: dict[str, list[str]] = {}  # Less what it has taken, and without what it has delivered.

    def find(self, kind: str) -> Generator[Action, str, str]:
        """Walks to an item of this kind and names it, or returns "" when there is none."""
        yield from self._plan(f"find {kind}")
        if item := self._item_at(self._at, kind):
            return item
        answer = yield Action.harness_call("recall", kind)
        hinted = _unsearched(answer) or self._hinted(answer, kind)
        seen = [place for place in self._seen if self._item_at(place, kind)]
        if item := (yield from self._search(seen + hinted, kind)):
            return item
        left = _unsearched((yield Action.harness_call("track", kind))) or self._places
        rest = [place for place in left if place not in self._seen and place not in hinted]
        if item := (yield from self._search(sorted(rest, key=lambda place: _kind(place) in _SEARCHED_LAST), kind)):
            yield Action.harness_call("note", f"{kind} is at {_kind(self._at)}")
        return item

    def fetch(self, kind: str) -> Generator[Action, str, str]:
        item = yield from self.find(kind)
        if item:
            absent = [name for number in (1, 2, 3) if (name := f"{kind} {number}") not in self._seen[self._at]]
            if absent:
                yield from self._slip(_MISNUMBERS, f"take {self._rng.choice(absent)} from {self._at}")
            yield Action.command(f"take {item} from {self._at}")
            self._seen[self._at].remove(item)
        return item

    def treat(self, item: str, goal: str) -> Expert:
        for pattern, (verb, appliance) in _TREATMENTS.items():
            if re.search(pattern, goal):
                yield from self._plan(f"{verb} {item}")
                yield from self._go(f"{appliance} 1")
                yield Action.command(f"{verb} {item} with {self._at}")
                if self._rng.random() < _DOUBLE_CHECKS:
                    yield Action.harness_call("track", item)

    def deliver(self, item: str, kind: str) -> Expert:
        yield from self._plan(f"put {item} in {kind}")
        yield from self._enter(f"{kind} 1")
        yield Action.command(f"move {item} to {self._at}")
        self._delivered = self._at

    def _hinted(self, answer: str, kind: str) -> list[str]:
        """For a harness without belief, which does not name the places."""
        hint = re.search(rf"\b{kind} is often at (.*)", answer)
        kinds = hint[1].split(", ") if hint else []
        return [place for one in kinds for place in self._places if _kind(place) == one and place not in self._seen]

    def _plan(self, subgoal: str) -> Expert:
        if self._rng.random() < _PLANS:
            yield Action.harness_call("commit", subgoal)

    def _slip(self, chance: float, command: str) -> Expert:
        if self._rng.random() < chance and self._episode.steps_left > _STEPS_TO_SPARE:
            yield Mistake.command(command)

    def _search(self, places: list[str], kind: str) -> Generator[Action, str, str]:
        for place in places:
            yield from self._enter(place)
            if item := self._item_at(place, kind):
                return item
            if self._seen.get(place) and place != self._delivered:
                yield from self._slip(_IMAGINES, f"take {kind} {self._rng.choice((1, 1, 2))} from {place}")
        return ""

    def _item_at(self, place: str, kind: str) -> str:
        return next((item for item in self._seen.get(place, ()) if _kind(item) == kind), "")

    def _go(self, place: str) -> Expert:
        if place != self._at:
            self._at = place
            self._look((yield Action.command(f"go to {place}")))

    def _enter(self, place: str) -> Expert:
        yield from self._go(place)
        if self._closed:
            self._look((yield Action.command(f"open {place}")))

    def _look(self, observation: str) -> None:
        self._closed = " is closed." in observation
        if observation.startswith("Nothing happens"):
            # Places can share a spot, and the game refuses a walk to where the player already stands.
            return
        for place, items in perceive(observation).contents.items():
            self._seen.setdefault(place, items)
