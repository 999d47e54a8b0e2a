"""Gets asks to the agents that answer them."""

from collections.abc import Mapping, Sequence

from localrl.rollout.asks import Agent, Answers, Ask, Asking, NoReply, Reply, Result, Role


class Cast:
    """An agent for each role. The policy takes the roles that have no other."""

    def __init__(self, policy: Agent, others: Mapping[Role, Agent]) -> None:
        self._agents: dict[Role, Agent] = {"policy": policy, **others}
        self.continuous = all(getattr(agent, "continuous", False) for agent in self._agents.values())

    def reply(self, asks: Sequence[Ask]) -> list[Reply | NoReply | None]:
        answers: dict[Ask, Reply | NoReply | None] = {}
        for role, agent in self._agents.items():
            if own := [ask for ask in asks if (ask.role if ask.role in self._agents else "policy") == role]:
                answers |= zip(own, agent.reply(own), strict=True)
        return [answers[ask] for ask in asks]


class Queue:
    """Hands an agent a bounded number of asks at a time, as memory was planned for no more."""

    def __init__(self, agent: Agent, most: int) -> None:
        self._agent = agent
        self._most = most
        self._under_way: set[Ask] = set()
        self._answers: dict[Ask, Reply | NoReply] = {}

    def work(self, asks: Sequence[Ask]) -> None:
        left = [ask for ask in asks if ask not in self._answers]
        if len(left) > self._most:
            left = sorted(left, key=lambda ask: ask not in self._under_way)[: self._most]
        replies = zip(left, self._agent.reply(left) if left else (), strict=True)
        self._answers |= {ask: reply for ask, reply in replies if reply}
        self._under_way = set(left) - self._answers.keys()

    def take(self, asks: Sequence[Ask]) -> Answers | None:
        """The answers, once all are there."""
        return [self._answers.pop(ask) for ask in asks] if all(ask in self._answers for ask in asks) else None


def consult(agent: Agent, works: Sequence[Asking[Result]], most: int) -> list[Result]:
    """Runs work that needs no game to its end."""
    queue, results, waiting = Queue(agent, most), dict[int, Result](), dict[int, list[Ask]]()

    def resume(index: int, answers: Answers | None) -> None:
        try:
            waiting[index] = next(works[index]) if answers is None else works[index].send(answers)
        except StopIteration as end:
            waiting.pop(index, None)
            results[index] = end.value

    for index in range(len(works)):
        resume(index, None)
    while waiting:
        queue.work([ask for asks in waiting.values() for ask in asks])
        for index, asks in list(waiting.items()):
            if (answers := queue.take(asks)) is not None:
                resume(index, answers)
    return [results[index] for index in range(len(works))]
