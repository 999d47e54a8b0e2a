"""Turns a batch of episodes into the next experience store, by rule."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from localrl.envs.protocol import Perceive
from localrl.harness.belief import Belief
from localrl.harness.entries import Entry
from localrl.harness.experience import Experience
from localrl.harness.words import kind_of
from localrl.recipe.harness import HarnessSettings
from localrl.records import FINAL, Action, Episode, Turn, clipped

LONGEST_TEXT = 200
_LONGEST_TASK = 300
_LONGEST_SOLUTION = 2000
_WEAKEST_TENDENCY = 0.05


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

    Entries that were not there `before` have had no chance to help, so up to half of the room is theirs.
    """
    known = {entry.key for entry in before}
    ranked = sorted(entries, key=lambda e: (e.helpfulness, e.kind != "note", e.updated, e.hits), reverse=True)
    newcomers = {entry.key for entry in [e for e in ranked if e.key not in known][: (capacity + 1) // 2]}
    ranked.sort(key=lambda entry: entry.key not in newcomers)
    return sorted(ranked[:capacity], key=lambda entry: entry.key)


def _step(turn: Turn, action: Action) -> str:
    """In the form in which the model would have to write it."""
    if "tool_calls" in turn.message:
        return f"{action.name} {json.dumps(action.arguments, ensure_ascii=False)}"
    return action.argument if action.name == FINAL else action.text


class _Draft:
    def __init__(self, experience: Experience, episodes: list[Episode]) -> None:
        uses = Counter(shown for episode in episodes for shown in episode.recalled)
        wins = Counter(shown for episode in episodes if episode.won for shown in episode.recalled)
        self._entries = {
            entry.key: replace(entry, uses=entry.uses + uses[entry.id], wins=entry.wins + wins[entry.id])
            for entry in experience.entries
        }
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
        looked = {kind_of(place) for place in belief.as_found}
        seen = [(kind_of(item), kind_of(place)) for place, items in belief.as_found.items() for item in items]
        found = {item for item, _ in seen} if belief.scope else set()
        for key, entry in list(self._entries.items()):
            if not entry.place or entry.scope not in ("", belief.scope) or (entry.subject, entry.place) in seen:
                continue
            if entry.place in looked or entry.subject in found:
                self._entries[key] = weaker = replace(entry, misses=entry.misses + 1)
                if entry.scope or weaker.confidence < _WEAKEST_TENDENCY:
                    del self._entries[key]
        for item, place in dict.fromkeys(seen):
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
        entries = [entry for entry in self._entries.values() if not (entry.kind == "note" and self._settled(entry))]
        return bounded(entries, self._before, capacity)

    def _settled(self, note: Entry) -> bool:
        """Whether sightings already answer the note's claim, by agreeing or, in a named world, by disagreeing."""
        return bool(note.place) and any(
            (kind, scope, subject) == ("hint", note.scope, note.subject) and (scope or place == note.place)
            for kind, scope, subject, place in self._entries
        )

    def _support(self, entry: Entry) -> None:
        known = self._entries.get(entry.key) or replace(entry, hits=0)
        self._entries[entry.key] = replace(known, text=entry.text, hits=known.hits + 1, updated=self._now)
