"""The rules and the words of the household game."""

import re
from dataclasses import dataclass

from localrl.envs.protocol import HAND, EnvSession, ParsedObservation, StepResult
from localrl.records import Action

PLACES = ("shelf", "desk", "sofa", "bed", "table", "drawer", "closet", "counter", "chair", "bench")
ITEMS = ("mug", "cup", "plate", "bowl", "spoon", "fork", "pot", "pan", "jar", "apple", "egg", "potato")
APPLIANCES = {"wash": "sink", "heat": "stove", "cool": "fridge"}
KINDS = ("put", *APPLIANCES)
_STATES = {"wash": "clean", "heat": "hot", "cool": "cold"}

INSTRUCTIONS = (
    f"Do the errand. Places: {', '.join(PLACES)}, {', '.join(APPLIANCES.values())}.\n"
    "Commands: go PLACE, take ITEM, put ITEM, wash ITEM (sink), heat ITEM (stove), cool ITEM (fridge)."
)


@dataclass(frozen=True)
class Errand:
    """Take the item, carry it to the destination, and do `kind` to it there."""

    house: int
    kind: str
    item: str
    destination: str
    told: str = ""
    """Where the item is, if the errand says."""

    def describe(self) -> str:
        onto = f" on the {self.destination}" if self.kind == "put" else ""
        hint = f" It is at the {self.told}." if self.told else ""
        return f"House {self.house}. {self.kind.capitalize()} the {self.item}{onto}.{hint}"

    @classmethod
    def read(cls, text: str) -> "Errand | None":
        match = re.match(r"House (\d+)\. (\w+) the (\w+)(?: on the (\w+))?\.(?: It is at the (\w+)\.)?", text)
        if not match:
            return None
        kind = match[2].lower()
        return cls(int(match[1]), kind, match[3], match[4] or APPLIANCES[kind], match[5] or "")


def read_command(action: Action) -> tuple[str, str]:
    words = [word for word in action.argument.lower().rstrip(".").split() if word not in ("the", "to")]
    return (words[0], words[1]) if len(words) == 2 else ("", "")


class House(EnvSession):
    """The session of one errand."""

    def __init__(self, errand: Errand, layout: dict[str, str]) -> None:
        self.opening = errand.describe()
        self._errand = errand
        self._where = dict(layout)
        self._at = ""

    def step(self, action: Action) -> StepResult:
        verb, thing = read_command(action)
        if verb == "go" and thing in (*PLACES, *APPLIANCES.values()):
            self._at = thing
            here = [item for item, place in self._where.items() if place == thing]
            return StepResult(f"At the {thing}: {', '.join(here) or 'nothing'}.")
        if verb == "take" and self._where.get(thing) == self._at and HAND not in self._where.values():
            self._where[thing] = HAND
            return StepResult(f"You take the {thing}.")
        if self._where.get(thing) == HAND:
            won = (verb, thing, self._at) == (self._errand.kind, self._errand.item, self._errand.destination)
            if verb == "put":
                self._where[thing] = self._at
                return StepResult(f"You put the {thing} on the {self._at}.", done=won, won=won)
            if APPLIANCES.get(verb) == self._at:
                return StepResult(f"The {thing} is {_STATES[verb]}.", done=won, won=won)
        return StepResult("Nothing happens.", valid=False)


def perceive(observation: str) -> ParsedObservation:
    if errand := Errand.read(observation):
        return ParsedObservation(goal=f"{errand.kind} {errand.item}", scope=f"house {errand.house}")
    if match := re.match(r"At the (\w+): (.*)\.", observation):
        return ParsedObservation(
            at=match[1], contents={match[1]: [] if match[2] == "nothing" else match[2].split(", ")}
        )
    if match := re.match(r"You (?:take|put) the (\w+)(?: on the (\w+))?\.", observation):
        return ParsedObservation(moved={match[1]: match[2] or HAND})
    if match := re.match(r"The (\w+) is (\w+)\.", observation):
        return ParsedObservation(states={match[1]: match[2]})
    return ParsedObservation()
