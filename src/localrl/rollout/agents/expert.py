"""An environment's scripted expert, as the agent and as a verifier."""

from collections.abc import Callable, Sequence
from random import Random

from localrl.chat.tool_calls import assistant_message
from localrl.envs.protocol import Expert, Mistake
from localrl.harness.verifier.questions import TOP
from localrl.records import FINAL, HARNESS_PARAMETERS, Action, Episode
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest
from localrl.rollout.spec import EpisodeSpec


class ExpertAgent:
    """An agent that plays the actions of the environment's scripted expert."""

    def __init__(self, spec: EpisodeSpec, mistakes: bool = False) -> None:
        """With `mistakes`, it makes those that the expert plants, unless one would end the episode."""
        self._spec = spec
        self._mistakes = mistakes and spec.agent.max_invalid > 2
        self._experts: dict[int, Expert] = {}

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Completion | CompletionError]:
        self._experts = {id(request.episode): self._expert_for(request) for request in requests}
        return [self._next(request) for request in requests]

    def _expert_for(self, request: CompletionRequest) -> Expert:
        episode = request.episode
        return self._experts[id(episode)] if episode.turns else self._spec.env.expert(episode, Random(request.seed))

    def _next(self, request: CompletionRequest) -> Completion | CompletionError:
        expert, turns = self._experts[id(request.episode)], request.episode.turns
        if turns and turns[-1].action and turns[-1].action.name == FINAL:  # It was asked to check, and stands by it.
            return Completion(turns[-1].message)
        try:
            action = expert.send(turns[-1].observation) if turns else next(expert)
            while not self._makes(action):  # The expert then learns only what is on display anyway.
                action = expert.send(request.shown.get("experience", "") if action.name == "recall" else "")
        except StopIteration:
            return CompletionError("lost")
        return Completion(self._spec.actions.write(action))

    def _makes(self, action: Action) -> bool:
        if isinstance(action, Mistake):
            return self._mistakes
        return action.name not in HARNESS_PARAMETERS or action.name in self._spec.harness_actions


class ExpertVerifier:
    """An agent that judges candidates with the environment's own rating of actions."""

    continuous = True

    def __init__(self, rate: Callable[[Episode, Action], int]) -> None:
        self._rate = rate

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Completion]:
        return [self._verdict(request) for request in requests]

    def _verdict(self, request: CompletionRequest) -> Completion:
        """Of a whole attempt, it rates whether the environment said that it was won."""
        assert request.question
        scores = [
            self._rate(request.episode, candidate) if isinstance(candidate, Action) else TOP * candidate.told_won
            for candidate in request.question.candidates
        ]
        return Completion(assistant_message(request.question.answer(scores)))
