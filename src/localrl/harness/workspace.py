"""One episode's workspace, and the four actions that reach it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from localrl.chat.tool_calls import string_tool
from localrl.envs.protocol import Perceive
from localrl.harness.belief import Belief
from localrl.harness.entries import Entry
from localrl.harness.experience import Experience
from localrl.harness.words import gist, kind_of
from localrl.recipe.harness import HarnessSettings
from localrl.records import HARNESS_PARAMETERS, Action, Task, Tool, Turn

_ACTIONS = {
    "track": ("belief", "what you have seen"),
    "commit": ("progress", "start a subgoal"),
    "recall": ("experience", "what past episodes learned"),
    "note": ("experience", "save a lesson"),
}
READS = ("track", "recall")
USAGE = "Also, for a step each:"


def is_on(name: str, settings: HarnessSettings) -> bool:
    """Whether the model has an action, or in `always_on` mode what that action would tell."""
    return settings.mode != "off" and getattr(settings, _ACTIONS[name][0]) and name not in settings.without


def offered_actions(settings: HarnessSettings) -> list[str]:
    """In `always_on` mode there is nothing to ask for, so only the two that write are offered."""
    return [name for name in _ACTIONS if is_on(name, settings) and (settings.mode == "inline" or name not in READS)]


def harness_tools(settings: HarnessSettings) -> list[Tool]:
    return [
        string_tool(name, f"{_ACTIONS[name][1].capitalize()}.", HARNESS_PARAMETERS[name], required=name == "note")
        for name in offered_actions(settings)
    ]


def harness_instructions(settings: HarnessSettings) -> str:
    """What the tool schemas would say, for a model that acts in text."""
    usages = [f"{name} {HARNESS_PARAMETERS[name].upper()} ({_ACTIONS[name][1]})" for name in offered_actions(settings)]
    return f"{USAGE} {', '.join(usages)}." if usages else ""


@dataclass
class Progress:
    """The agent's subgoals, which `commit` updates. Committing to one marks the one before it done."""

    done: list[str] = field(default_factory=list)
    current: str = ""
    planned: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """Only a person writes these two, in a served workspace's file."""

    def commit(self, subgoal: str) -> bool:
        """Returns whether anything changed. An empty subgoal closes the current one, and an old one is reopened."""
        if gist(subgoal) == gist(self.current):
            return False
        self.done = [goal for goal in (*self.done, self.current) if goal and gist(goal) != gist(subgoal)]
        self.planned = [goal for goal in self.planned if gist(goal) != gist(subgoal)]
        self.current = subgoal
        return True

    def summary(self) -> str:
        lists = {"Done": self.done, "Now": [self.current] if self.current else [], "Next": self.planned}
        parts = [f"{title}: {'; '.join(goals)}." for title, goals in lists.items() if goals]
        return " ".join(parts + self.remarks) or "No subgoals yet."


class Workspace:
    """An episode's belief, progress and experience, which answer the harness's calls."""

    def __init__(self, settings: HarnessSettings, experience: Experience, perceive: Perceive) -> None:
        self._settings = settings
        self._experience = experience
        self._perceive = perceive
        self.belief = Belief()
        self.progress = Progress()
        self._notes: set[str] = set()
        self.recalled: list[str] = []
        """The ids of the entries that have been shown."""

    def begin(self, opening: str) -> None:
        self.belief.begin(self._perceive(opening))

    def skills(self, task: Task, opening: str) -> dict[str, str]:
        """Solutions of the most similar tasks. A task's own would give the answer away."""
        matches = self._experience.search(opening, "") if self._settings.skills else []
        others = [entry for entry in matches if entry.kind == "solution" and entry.subject != task.id]
        chosen = others[: self._settings.skills]
        self._remember(chosen)
        return {"solved before": "\n".join(entry.text for entry in chosen)} if chosen else {}

    def observe(self, action: Action, observation: str) -> None:
        self.belief.observe(self._perceive(observation), action)

    def call(self, action: Action, in_view: Sequence[Turn]) -> tuple[str, bool]:
        """The answer, and whether the call was useless: it changed nothing, or its answer is still in view."""
        text = action.argument
        if action.name == "commit":
            changed = self.progress.commit(text)
            return self.progress.summary(), not changed
        if action.name == "note":  # Consolidation reads it from the episode, so the batch's experience stays frozen.
            repeated = text.lower() in self._notes
            self._notes.add(text.lower())
            return "Noted.", repeated
        answer = self.belief.track(text) if action.name == "track" else self._recall(text)
        earlier = (turn.observation for turn in in_view if turn.action and turn.action.name == action.name)
        return answer, answer in earlier

    def shown(self) -> dict[str, str]:
        """The parts that `always_on` mode shows on this turn."""
        if self._settings.mode != "always_on":
            return {}
        views: dict[str, Callable[[], str]] = {
            "track": self.belief.summary,
            "commit": self.progress.summary,
            "recall": partial(self._recall, ""),
        }
        return {_ACTIONS[name][0]: view() for name, view in views.items() if is_on(name, self._settings)}

    def _recall(self, query: str) -> str:
        belief, query = self.belief, query or self.belief.goal
        here = {kind_of(place) for place in belief.places} if self._settings.belief else set()
        found = self._experience.recall(query, belief.scope, self._settings.results, here)
        entries = [entry for _, entries in found for entry in entries]
        self._remember(entries)
        leads = belief.leads(query, [entry.place for entry in entries if entry.kind == "hint"]) if here else []
        return "\n".join([*([line for line, _ in found] or [f"{query}: unknown"]), *leads])

    def _remember(self, entries: list[Entry]) -> None:
        self.recalled += [id for id in dict.fromkeys(entry.id for entry in entries) if id not in self.recalled]
