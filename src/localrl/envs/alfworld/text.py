"""Reads ALFWorld's sentences, in the wording of game versions 2.1.1 and 2.1.3."""

import re

from localrl.envs.protocol import HAND, ParsedObservation

THING = r"[a-z]+ \d+"

INSTRUCTIONS = (
    "Do the task in this room. Name things with their number, as in 'go to desk 1'.\n"
    "Commands: go to PLACE, open PLACE, close PLACE, take ITEM from PLACE, move ITEM to PLACE, clean ITEM with PLACE, "
    "heat ITEM with PLACE, cool ITEM with PLACE, use ITEM, examine THING, inventory, look."
)
_STATES = {"clean": "clean", "heat": "hot", "cool": "cold", "turn on": "on", "turn off": "off"}


def perceive(observation: str) -> ParsedObservation:
    parsed = ParsedObservation()
    if match := re.search(r"Your task is to: (.*)", observation):
        parsed.goal = match[1].strip(". ")
        parsed.places = re.findall(THING, observation[: match.start()])
    if match := re.search(rf"The ({THING}) is closed\.", observation):
        parsed.at = match[1]
    if match := re.search(rf"(?:On the ({THING}),|The ({THING}) is open\. In it,) you see ([^.]*)\.", observation):
        parsed.at = match[1] or match[2]
        parsed.contents = {parsed.at: re.findall(THING, match[3])}
    if match := re.match(rf"You pick up the ({THING})", observation):
        parsed.moved = {match[1]: HAND}
    if match := re.match(rf"You (?:put|move) the ({THING}) (?:in/on|to) the ({THING})", observation):
        parsed.moved = {match[1]: match[2]}
    if match := re.match(rf"You ({'|'.join(_STATES)}) the ({THING})", observation):
        parsed.states = {match[2]: _STATES[match[1]]}
    return parsed


def in_game_wording(command: str, admissible: list[str]) -> str:
    """Either version's way of putting an item down works in both, so that a model carries over between them."""
    command = " ".join(command.lower().rstrip(".").split())
    if match := re.fullmatch(rf"(?:move|put) ({THING}) (?:to|in/on|in|on) ({THING})", command):
        wordings = (f"move {match[1]} to {match[2]}", f"put {match[1]} in/on {match[2]}")
        return next((wording for wording in wordings if wording in admissible), command)
    return command
