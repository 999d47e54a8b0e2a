"""Gets asks to the agents that answer them."""

from collections.abc import Mapping, Sequence

from localrl.rollout.requests import (
    Agent,
    Completion,
    CompletionError,
    CompletionRequest,
    Completions,
    Requesting,
    Result,
    Role,
)


class RoleRouter:
    """An agent for each role. The policy takes the roles that have no other."""

    def __init__(self, policy: Agent, others: Mapping[Role, Agent]) -> None:
        self._agents: dict[Role, Agent] = {"policy": policy, **others}
        self.continuous = all(getattr(agent, "continuous", False) for agent in self._agents.values())

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Completion | CompletionError | None]:
        answers: dict[CompletionRequest, Completion | CompletionError | None] = {}
        for role, agent in self._agents.items():
            if own := [
                request for request in requests if (request.role if request.role in self._agents else "policy") == role
            ]:
                answers |= zip(own, agent.reply(own), strict=True)
        return [answers[request] for request in requests]


class RequestQueue:
    """Hands an agent a bounded number of asks at a time, as memory was planned for no more."""

    def __init__(self, agent: Agent, most: int) -> None:
        self._agent = agent
        self._most = most
        self._under_way: set[CompletionRequest] = set()
        self._answers: dict[CompletionRequest, Completion | CompletionError] = {}

    def work(self, requests: Sequence[CompletionRequest]) -> None:
        left = [request for request in requests if request not in self._answers]
        if len(left) > self._most:
            left = sorted(left, key=lambda request: request not in self._under_way)[: self._most]
        replies = zip(left, self._agent.reply(left) if left else (), strict=True)
        self._answers |= {request: reply for request, reply in replies if reply}
        self._under_way = set(left) - self._answers.keys()

    def take(self, requests: Sequence[CompletionRequest]) -> Completions | None:
        """The answers, once all are there."""
        return (
            [self._answers.pop(request) for request in requests]
            if all(request in self._answers for request in requests)
            else None
        )


def consult(agent: Agent, works: Sequence[Requesting[Result]], most: int) -> list[Result]:
    """Runs work that needs no game to its end."""
    queue, results, waiting = RequestQueue(agent, most), dict[int, Result](), dict[int, list[CompletionRequest]]()

    def resume(index: int, answers: Completions | None) -> None:
        try:
            waiting[index] = next(works[index]) if answers is None else works[index].send(answers)
        except StopIteration as end:
            waiting.pop(index, None)
            results[index] = end.value

    for index in range(len(works)):
        resume(index, None)
    while waiting:
        queue.work([request for requests in waiting.values() for request in requests])
        for index, requests in list(waiting.items()):
            if (answers := queue.take(requests)) is not None:
                resume(index, answers)
    return [results[index] for index in range(len(works))]
