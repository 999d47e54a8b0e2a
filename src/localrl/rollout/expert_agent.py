"""An environment's scripted expert, as the agent and as a verifier."""

from collections.abc import Callable, Sequence
from random import Random

from localrl.chat.tool_calls import assistant_message
from localrl.envs.protocol import Expert, Mistake
from localrl.harness.verifier.questions import TOP
from localrl.records import FINAL, HARNESS_PARAMETERS, Action, Episode
from localrl.rollout.asks import Ask, NoReply, Reply
from localrl.rollout.rules import Rules


class ExpertAgent:
    def __init__(self, rules: Rules, mistakes: bool = False) -> None:
        """With `mistakes`, it makes those that the expert plants, unless one would end the episode."""
        self._rules = rules
        self._mistakes = mistakes and rules.agent.max_invalid > 2
        self._experts: dict[int, Expert] = {}

    def reply(self, asks: Sequence[Ask]) -> list[Reply | NoReply]:
        self._experts = {id(ask.episode): self._expert_for(ask) for ask in asks}
        return [self._next(ask) for ask in asks]

    def _expert_for(self, ask: Ask) -> Expert:
        episode = ask.episode
        if episode.turns:
            return self._experts[id(episode)]
        return self._rules.env.expert(episode, Random(ask.seed))

    def _next(self, ask: Ask) -> Reply | NoReply:
        expert, turns = self._experts[id(ask.episode)], ask.episode.turns
        if turns and turns[-1].action and turns[-1].action.name == FINAL:  # It was asked to check, and stands by it.
            return Reply(turns[-1].message)
        try:
            action = expert.send(turns[-1].observation) if turns else next(expert)
            while not self._makes(action):  # The expert then learns only what is on display anyway.
                action = expert.send(ask.shown.get("experience", "") if action.name == "recall" else "")
        except StopIteration:
            return NoReply("lost")
        return Reply(self._rules.actions.write(action))

    def _makes(self, action: Action) -> bool:
        if isinstance(action, Mistake):
            return self._mistakes
        return action.name not in HARNESS_PARAMETERS or action.name in self._rules.harness_actions


class ExpertVerifier:
    continuous = True

    def __init__(self, rate: Callable[[Episode, Action], int]) -> None:
        self._rate = rate

    def reply(self, asks: Sequence[Ask]) -> list[Reply]:
        return [self._verdict(ask) for ask in asks]

    def _verdict(self, ask: Ask) -> Reply:
        """Of a whole attempt, it rates whether the game said that it was won."""
        assert ask.question
        scores = [
            self._rate(ask.episode, candidate) if isinstance(candidate, Action) else TOP * candidate.told_won
            for candidate in ask.question.candidates
        ]
        return Reply(assistant_message(ask.question.answer(scores)))
