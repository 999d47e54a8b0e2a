"""Scripted agents and hand-written episodes."""

from localrl.chat.tool_calls import assistant_message
from localrl.envs.household.env import Household
from localrl.harness.experience import Experience
from localrl.recipe.environments import HouseholdSettings
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.model import AgentSettings
from localrl.records import HARNESS_PARAMETERS, Action, Episode, Task, Turn
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Completion, CompletionError
from localrl.rollout.spec import EpisodeSpec

VARIED = "def varied(episodes): return [sum(next(episode.tokens()).reply) % 101 for episode in episodes]"
"""A reward that differs within the groups of a model that wins nothing."""


def household_engine(agent=None, harness=None, **env):
    household = Household(HouseholdSettings(name="household", **env))
    return RolloutEngine(EpisodeSpec(household, AgentSettings(**agent or {}), HarnessSettings(**harness or {})))


def told_tasks(engine):
    return [task for task in engine.spec.env.tasks("train") if not task.needed_calls]


class Script:
    """Gives its lines in turn, and keeps what it was asked."""

    def __init__(self, *lines):
        self.lines = lines
        self.requests = []

    def reply(self, requests):
        self.requests += requests
        return [self._line(len(request.episode.turns)) for request in requests]

    def _line(self, turn):
        if turn >= len(self.lines):
            return CompletionError("lost")
        line = self.lines[turn]
        return Completion(assistant_message(line)) if isinstance(line, str) else line


class Answering:
    """Answers each request with a function's text or reply, and keeps what it was asked."""

    def __init__(self, answer):
        self.answer = answer
        self.requests = []

    def reply(self, requests):
        self.requests += requests
        return [
            Completion(assistant_message(one)) if isinstance(one, str) else one for one in map(self.answer, requests)
        ]


def call(name, **arguments):
    return Completion(assistant_message("", [Action(name, arguments)]))


def play_one(engine, agent, task=None, experience=None):
    return engine.play([(task or engine.spec.env.tasks("train")[0], 0)], agent, experience or Experience())[0]


def episode(*steps, won=False, max_steps=10, opening="House 1. Wash the mug.", kind="wash"):
    """Each step is a command, or a command and its observation. A leading `!` marks it invalid."""
    turns = []
    for step in steps:
        command, observation = (step, "ok") if isinstance(step, str) else step
        valid, command = not command.startswith("!"), command.lstrip("!")
        verb, _, rest = command.partition(" ")
        harness = verb in HARNESS_PARAMETERS
        action = Action.harness_call(verb, rest) if harness else Action.command(command)
        turns.append(Turn(assistant_message(command), action, observation, valid, harness))
    ending = "won" if won else "out_of_steps" if len(turns) >= max_steps else "stuck"
    return Episode(Task("task", kind), max_steps, opening=opening, turns=turns, ending=ending)
