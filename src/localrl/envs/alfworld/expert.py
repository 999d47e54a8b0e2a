"""A scripted teacher for ALFWorld. It searches the room as a player must, helped by what it can recall."""

import re
from collections.abc import Generator
from random import Random

from localrl.envs.alfworld.text import THING, perceive
from localrl.envs.protocol import Expert
from localrl.records import Action, Episode

_TREATMENTS = {
    r"^clean |\ba clean ": ("clean", "sinkbasin"),
    r"^heat |\ba hot ": ("heat", "microwave"),
    r"^cool |\ba cool ": ("cool", "fridge"),
}
_SEARCHED_LAST = ("cabinet", "drawer", "fridge", "microwave", "safe", "stoveburner", "toaster")
_PLANS = 0.7
_DOUBLE_CHECKS = 0.35


def expert(episode: Episode, rng: Random) -> Expert:
    goal = perceive(episode.opening).goal
    player = _Player(re.findall(THING, episode.opening.partition("Your task")[0]), rng)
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


class _Player:
    def __init__(self, places: list[str], rng: Random) -> None:
        self._places = sorted(places, key=lambda place: (_kind(place), int(place.split()[1])))
        self._rng = rng
        self._at = ""
        self._closed = False
        self._seen: dict[str, list[str]] = {}  # Less what it has taken, and without what it has delivered.
        self._recalled: dict[str, list[str]] = {}

    def find(self, kind: str) -> Generator[Action, str, str]:
        """Walks to an item of this kind and names it, or returns "" when there is none."""
        yield from self._plan(f"find {kind}")
        if kind not in self._recalled:
            answer = yield Action.harness_call("recall", kind)
            hint = re.search(rf"\b{kind} is often at (.*)", answer)
            self._recalled[kind] = hint[1].split(", ") if hint else []
        likely = self._recalled[kind]

        def promise(place: str) -> tuple[bool, int, bool]:
            rank = likely.index(_kind(place)) if _kind(place) in likely else len(likely)
            return place not in self._seen, rank, _kind(place) in _SEARCHED_LAST

        for place in sorted(self._places, key=promise):
            if place in self._seen:
                if not self._item_at(place, kind):
                    continue
                yield Action.harness_call("track", kind)
            yield from self._enter(place)
            if item := self._item_at(place, kind):
                if _kind(place) not in likely:
                    likely.append(_kind(place))
                    yield Action.harness_call("note", f"{kind} is at {_kind(place)}")
                return item
        return ""

    def fetch(self, kind: str) -> Generator[Action, str, str]:
        item = yield from self.find(kind)
        if item:
            yield Action.command(f"take {item} from {self._at}")
            self._seen[self._at].remove(item)
        return item

    def treat(self, item: str, goal: str) -> Expert:
        for pattern, (verb, appliance) in _TREATMENTS.items():
            if re.search(pattern, goal):
                yield from self._plan(f"{verb} {item}")
                yield from self._go(self._first(appliance))
                yield Action.command(f"{verb} {item} with {self._at}")
                if self._rng.random() < _DOUBLE_CHECKS:
                    yield Action.harness_call("track", item)

    def deliver(self, item: str, kind: str) -> Expert:
        yield from self._plan(f"put {item} in {kind}")
        yield from self._enter(self._first(kind))
        yield Action.command(f"move {item} to {self._at}")

    def _plan(self, subgoal: str) -> Expert:
        if self._rng.random() < _PLANS:
            yield Action.harness_call("commit", subgoal)

    def _first(self, kind: str) -> str:
        return next((place for place in self._places if _kind(place) == kind), f"{kind} 1")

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
