"""Turns a batch of episodes into the next experience store, by rule."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from localrl.envs.protocol import Perceive
from localrl.harness.belief import Belief
from localrl.harness.entries import Entry, Key
from localrl.harness.experience import Experience
from localrl.harness.words import kind_of
from localrl.recipe.harness import HarnessSettings
from localrl.records import FINAL, Action, Episode, Turn, clipped

LONGEST_TEXT = 200
_LONGEST_TASK = 300
_LONGEST_SOLUTION = 2000
_WEAKEST_TENDENCY = 0.05
_Claim = tuple[str, str, str]
"""A world, an item and its place."""


def teaches(episode: Episode) -> bool:
    """Nothing is kept of one that cheated."""
    return episode.is_counted and episode.ending != "vetoed"


def consolidate(
    experience: Experience, episodes: Iterable[Episode], perceive: Perceive, settings: HarnessSettings
) -> Experience:
    """Reads only the text that the episodes saw and wrote."""
    taught = list(filter(teaches, episodes))
    draft = _Draft(experience, taught)
    for episode in taught:
        if settings.skills and episode.won:
            draft.add_solution(episode)
        if not settings.keeps_experience:
            continue
        belief = Belief().begin(perceive(episode.opening))
        for turn in episode.turns:
            if turn.action and turn.harness and turn.action.name == "note":
                draft.add_note(belief.scope, turn.action.argument)
            elif not turn.harness:
                belief.observe(perceive(turn.observation))
        draft.add_sightings(belief)
        if episode.won:
            draft.add_skill(episode)
        else:
            draft.add_mistake(episode)
    return Experience(draft.finish(settings.capacity), experience.generation + 1, experience.scaffolds)


def bounded(entries: Iterable[Entry], before: Iterable[Entry], capacity: int) -> list[Entry]:
    """What has helped least goes, and among equals old notes, then whatever was supported longest ago.

    Entries that were not there `before` have had no chance to help, so up to half of the capacity is theirs.
    """
    known = {entry.meaning for entry in before}
    ranked = sorted(entries, key=lambda e: (e.helpfulness, e.kind != "note", e.updated, e.hits), reverse=True)
    newcomers = set([entry for entry in ranked if entry.meaning not in known][: (capacity + 1) // 2])
    ranked.sort(key=lambda entry: entry not in newcomers)
    return sorted(ranked[:capacity], key=lambda entry: entry.key)


def _step(turn: Turn, action: Action) -> str:
    """In the form in which the model would have to write it."""
    if "tool_calls" in turn.message:
        return f"{action.name} {json.dumps(action.arguments, ensure_ascii=False)}"
    return action.argument if action.name == FINAL else action.text


class _Draft:
    """The next store. Entries that say where an item is are indexed, so that a sighting costs only what it touches."""

    def __init__(self, experience: Experience, episodes: list[Episode]) -> None:
        uses = Counter(shown for episode in episodes for shown in episode.recalled)
        wins = Counter(shown for episode in episodes if episode.won for shown in episode.recalled)
        self._entries: dict[Key, Entry] = {}
        """By meaning. Where a person wrote several notes with one, the others are under their keys."""
        self._claims: defaultdict[_Claim, set[Key]] = defaultdict(set)
        self._by_item: defaultdict[tuple[str, str], set[_Claim]] = defaultdict(set)
        self._by_place: defaultdict[tuple[str, str], set[_Claim]] = defaultdict(set)
        for entry in experience.entries:
            counted = replace(entry, uses=entry.uses + uses[entry.id], wins=entry.wins + wins[entry.id])
            self._put(entry.key if entry.meaning in self._entries else entry.meaning, counted)
        self._before = experience.entries
        self._now = experience.generation + 1

    def add_note(self, scope: str, text: str) -> None:
        self._support(Entry.note(scope, " ".join(text.split())[:LONGEST_TEXT]))

    def add_solution(self, episode: Episode) -> None:
        """Keeps the shortest for each task. One that is too long to show whole is not kept."""
        steps = [_step(turn, turn.action) for turn in episode.standing_turns if turn.action and turn.valid]
        task = " ".join(clipped(episode.opening, _LONGEST_TASK).split())
        text = "\n".join([task, *(f"> {step}" for step in steps)])
        if len(text) <= _LONGEST_SOLUTION:
            solution = Entry("solution", "", episode.task.id, text)
            known = self._entries.get(solution.key, solution)
            self._support(min(known, solution, key=lambda entry: entry.text.count("\n")))

    def add_sightings(self, belief: Belief) -> None:
        """In a named world, a sighting overrules what contradicts it. Elsewhere, it weakens it."""
        seen = dict.fromkeys((kind_of(i), kind_of(place)) for place, items in belief.as_found.items() for i in items)
        doubted: set[_Claim] = set()
        for scope in {"", belief.scope}:
            doubted.update(*(self._by_place[scope, kind_of(place)] for place in belief.as_found))
            doubted.update(*(self._by_item[scope, item] for item, _ in seen if belief.scope))
        for claim in doubted:
            if claim[1:] not in seen:
                self._weaken(claim)
        for item, place in seen:
            self._support(Entry("hint", belief.scope, item, place=place))

    def add_skill(self, episode: Episode) -> None:
        """Keeps the shortest winning order of verbs for each kind of task."""
        verbs = (turn.action.verb for turn in episode.turns if turn.action and turn.valid and not turn.harness)
        steps = ", ".join(verb for verb, _ in groupby(verbs))
        skill = Entry("skill", "", episode.task.kind, f"{episode.task.kind}: {steps}"[:LONGEST_TEXT])
        known = self._entries.get(skill.key, skill)
        self._support(min(known, skill, key=lambda entry: entry.text.count(",")))

    def add_mistake(self, episode: Episode) -> None:
        """Keeps a command that failed more than once in a lost episode: one for each verb and kind of task."""
        failures = Counter(turn.action.text for turn in episode.turns if turn.action and not turn.valid)
        for command, times in failures.most_common(1):
            if times > 1:
                kind = episode.task.kind
                self._support(Entry("mistake", "", kind, f"{kind}: repeating '{command[:60]}' did not help"))

    def finish(self, capacity: int) -> list[Entry]:
        """A note goes if sightings already answer its claim, by agreeing or, in a named world, by disagreeing."""
        sighted = {_question(entry) for entry in self._entries.values() if entry.kind == "hint"}
        left = [e for e in self._entries.values() if not (e.kind == "note" and e.place and _question(e) in sighted)]
        return bounded(left, self._before, capacity)

    def _support(self, entry: Entry) -> None:
        key = entry.key if entry.key in self._entries else entry.meaning
        known = self._entries.get(key) or replace(entry, hits=0)
        self._put(key, replace(known, text=entry.text, hits=known.hits + 1, updated=self._now))

    def _put(self, key: Key, entry: Entry) -> None:
        self._entries[key] = entry
        if entry.place:
            claim = entry.scope, entry.subject, entry.place
            self._claims[claim].add(key)
            self._by_item[entry.scope, entry.subject].add(claim)
            self._by_place[entry.scope, entry.place].add(claim)

    def _weaken(self, claim: _Claim) -> None:
        (scope, item, place), keys = claim, self._claims[claim]
        for key in list(keys):
            self._entries[key] = weaker = replace(self._entries[key], misses=self._entries[key].misses + 1)
            if scope or weaker.confidence < _WEAKEST_TENDENCY:
                del self._entries[key]
                keys.remove(key)
        if not keys:
            self._by_item[scope, item].remove(claim)
            self._by_place[scope, place].remove(claim)


def _question(entry: Entry) -> _Claim:
    """In a named world, where an item is. Elsewhere, whether it is often at one place."""
    return entry.scope, entry.subject, "" if entry.scope else entry.place
