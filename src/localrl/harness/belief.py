"""What this episode has observed so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from localrl.envs.protocol import HAND, ParsedObservation
from localrl.harness.words import keywords, kind_of, mentions
from localrl.records import Action

_MOST_FACTS = 20
_LONGEST_SUBJECT = 80


@dataclass
class Belief:
    """What the agent has observed in this episode, which `track` reports."""

    goal: str = ""
    scope: str = ""
    facts: dict[str, str] = field(default_factory=dict)
    at: str = ""
    where: dict[str, str] = field(default_factory=dict)
    states: dict[str, str] = field(default_factory=dict)
    moved: list[str] = field(default_factory=list)
    as_found: dict[str, list[str]] = field(default_factory=dict)
    """Each visited place's items, before the agent moved any. This is what experience learns from."""
    places: list[str] = field(default_factory=list)
    """All the places that there are to search, where the task has listed them."""

    def begin(self, opening: ParsedObservation) -> "Belief":
        """A task, or a further turn of a served conversation."""
        self.goal, self.scope = opening.goal or self.goal, opening.scope or self.scope
        self.observe(opening)
        return self

    def observe(self, parsed: ParsedObservation, action: Action | None = None) -> None:
        result = {" ".join(action.text.split())[:_LONGEST_SUBJECT]: parsed.result} if action and parsed.result else {}
        for subject, fact in (result | parsed.facts).items():
            self.facts.pop(subject, None)  # The newest come last.
            self.facts[subject] = fact
        self.at, self.places = parsed.at or self.at, parsed.places or self.places
        for place, items in parsed.contents.items():
            self.as_found.setdefault(place, [item for item in items if item not in self.moved])
            self.where = {item: where for item, where in self.where.items() if where != place}
            self.where.update(dict.fromkeys(items, place))
        self.where.update(parsed.moved)
        self.moved += [item for item in parsed.moved if item not in self.moved]
        self.states.update(parsed.states)

    def track(self, query: str) -> str:
        if not query:
            return self.summary()
        lines = [self._describe_item(item) for item in self.where if mentions(query, item)]
        lines += [self._describe_place(place) for place in self.as_found if mentions(query, place)]
        lines += self._describe_facts(query)
        searched = f" at {', '.join(self.as_found)}" if self.as_found and not self.places else ""
        return "\n".join([*(lines or [f"{query}: not seen{searched}"]), *self._describe_unsearched(self.places)])

    def leads(self, query: str, kinds: Sequence[str]) -> list[str]:
        """What this episode adds to a hint: the items seen and left lying, and the unsearched places of these kinds."""
        lying = [item for item in self.where if mentions(query, item) and item not in self.moved]
        hinted = [place for kind in dict.fromkeys(kinds) for place in self.places if kind_of(place) == kind]
        return [*map(self._describe_item, lying), *self._describe_unsearched(hinted)]

    def summary(self) -> str:
        lines = [f"You are at {self.at}"] if self.at else []
        lines += [self._describe_item(item) for item in self.where if item in self.moved or item in self.states]
        lines += [self._describe_place(place) for place in self.as_found] + self._describe_unsearched(self.places)
        return "\n".join(lines + self._describe_facts("")) or "Nothing seen yet."

    def _describe_unsearched(self, places: Sequence[str]) -> list[str]:
        left = [place for place in places if place not in self.as_found]
        return [f"Not searched: {', '.join(left)}"] if left else []

    def _describe_facts(self, query: str) -> list[str]:
        lines = [f"{subject}: {fact}" for subject, fact in self.facts.items()]
        lines = [line for line in lines if set(keywords(query)) <= set(keywords(line))]
        return ([f"({len(lines) - _MOST_FACTS} older)"] if len(lines) > _MOST_FACTS else []) + lines[-_MOST_FACTS:]

    def _describe_item(self, item: str) -> str:
        place = "in hand" if self.where[item] == HAND else f"at {self.where[item]}"
        return f"{item} is {place}" + (f", {self.states[item]}" if item in self.states else "")

    def _describe_place(self, place: str) -> str:
        return f"{place}: {', '.join(item for item, where in self.where.items() if where == place) or 'nothing'}"
