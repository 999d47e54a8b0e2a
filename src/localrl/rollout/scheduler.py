"""Runs many episodes at once: requests go to the agents in batches, and environment steps run in threads."""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from localrl.errors import RunError
from localrl.records import Episode
from localrl.rollout.requests import (
    Agent,
    Completion,
    CompletionError,
    CompletionRequest,
    Completions,
    Polled,
    Requesting,
    Role,
    T,
)
from localrl.rollout.runner import EpisodeRunner
from localrl.rollout.spec import EpisodeSpec

_FAILED_TASKS_IN_A_ROW = 4
_POLL_SECONDS = 0.1


class RolloutScheduler:
    """Keeps up to `agent.parallel` episodes running, and starts a waiting one whenever another ends."""

    def __init__(self, spec: EpisodeSpec, agent: Agent, failing: set[str]) -> None:
        """`failing` holds the tasks that failed since the last one that did not. Successive schedulers share it."""
        self.waiting: deque[EpisodeRunner] = deque()
        """Another thread may add to it."""
        self._queue = RequestQueue(agent, spec.agent.parallel)
        self._failing = failing
        self._size = spec.agent.parallel
        self._threads = ThreadPoolExecutor(self._size)
        self._runners: list[EpisodeRunner] = []
        self._playing: dict[EpisodeRunner, Future[None]] = {}
        chosen = spec.agent.wait_for_games
        # A sampler that takes whole batches would be handed a few replies at a time.
        self._waits = (spec.env.is_instant if chosen is None else chosen) or not getattr(agent, "continuous", False)

    def __bool__(self) -> bool:
        return bool(self._runners or self.waiting)

    def advance(self) -> list[EpisodeRunner]:
        """Lets the agent work a little, and returns the runners whose episodes have ended."""
        ready = [runner for runner in self._runners if runner not in self._playing and runner.requests]
        self._queue.work([request for runner in ready for request in runner.requests])
        for runner in ready:
            if completions := self._queue.take(runner.requests):
                self._playing[runner] = self._threads.submit(runner.resume, completions)
        while self.waiting and len(self._runners) < self._size:
            self._runners.append(runner := self.waiting.popleft())
            self._playing[runner] = self._threads.submit(runner.resume, None)
        if self._waits:
            wait(self._playing.values())
        elif len(self._playing) == len(self._runners):
            wait(self._playing.values(), _POLL_SECONDS, FIRST_COMPLETED)
        for runner in [runner for runner, step in self._playing.items() if step.done()]:
            self._playing.pop(runner).result()
        ended = [runner for runner in self._runners if runner not in self._playing and not runner.requests]
        for runner in ended:
            self._runners.remove(runner)
            self.waiting.extend(runner.followers)
            if not runner.followers:
                self._watch_failures(runner.episode)
        return ended

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for runner in self._runners:
            if step := self._playing.get(runner):
                step.add_done_callback(lambda _, runner=runner: runner.close())  # type: ignore[misc]
            else:
                runner.close()

    def _watch_failures(self, episode: Episode) -> None:
        if not episode.failed:
            self._failing.clear()
            return
        self._failing.add(episode.task.id)
        if len(self._failing) >= _FAILED_TASKS_IN_A_ROW:
            raise RunError(f"{len(self._failing)} tasks in a row could not be played. The last: {episode.error}")


class RoleRouter:
    """An agent that sends each request to the agent for its role, or to the policy if that role has none."""

    def __init__(self, policy: Agent, others: Mapping[Role, Agent]) -> None:
        self._agents: dict[Role, Agent] = {"policy": policy, **others}
        self.continuous = all(getattr(agent, "continuous", False) for agent in self._agents.values())

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Polled]:
        completions: dict[CompletionRequest, Polled] = {}
        for role, agent in self._agents.items():
            if own := [one for one in requests if (one.role if one.role in self._agents else "policy") == role]:
                completions |= zip(own, agent.reply(own), strict=True)
        return [completions[request] for request in requests]


class RequestQueue:
    """Gives an agent a bounded number of requests at a time, as the memory plan assumes."""

    def __init__(self, agent: Agent, most: int) -> None:
        self._agent = agent
        self._most = most
        self._under_way: set[CompletionRequest] = set()
        self._completions: dict[CompletionRequest, Completion | CompletionError] = {}

    def work(self, requests: Sequence[CompletionRequest]) -> None:
        left = [request for request in requests if request not in self._completions]
        if len(left) > self._most:
            left = sorted(left, key=lambda request: request not in self._under_way)[: self._most]
        replies = zip(left, self._agent.reply(left) if left else (), strict=True)
        self._completions |= {request: reply for request, reply in replies if reply}
        self._under_way = set(left) - self._completions.keys()

    def take(self, requests: Sequence[CompletionRequest]) -> Completions | None:
        """The completions, once all are there."""
        is_done = all(request in self._completions for request in requests)
        return [self._completions.pop(request) for request in requests] if is_done else None


def run_requests(agent: Agent, routines: Sequence[Requesting[T]], most: int) -> list[T]:
    """Runs routines that need no environment to their end, with at most `most` requests at a time."""
    queue, results, waiting = RequestQueue(agent, most), dict[int, T](), dict[int, list[CompletionRequest]]()

    def resume(index: int, completions: Completions | None) -> None:
        try:
            waiting[index] = next(routines[index]) if completions is None else routines[index].send(completions)
        except StopIteration as end:
            waiting.pop(index, None)
            results[index] = end.value

    for index in range(len(routines)):
        resume(index, None)
    while waiting:
        queue.work([request for requests in waiting.values() for request in requests])
        for index, requests in list(waiting.items()):
            if (completions := queue.take(requests)) is not None:
                resume(index, completions)
    return [results[index] for index in range(len(routines))]
