"""The episodes that are being played at once: replies in batches, and games in threads."""

from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from localrl.errors import RunError
from localrl.records import Episode
from localrl.rollout.requests import Agent
from localrl.rollout.routing import RequestQueue
from localrl.rollout.runner import EpisodeRunner
from localrl.rollout.spec import EpisodeSpec

_FAILED_TASKS_IN_A_ROW = 4
_GLANCE_SECONDS = 0.1


class RolloutScheduler:
    def __init__(self, spec: EpisodeSpec, agent: Agent, failing: set[str]) -> None:
        """`failing` has the tasks that have failed since any was last played, at this table or an earlier one."""
        self.waiting: deque[EpisodeRunner] = deque()
        """Another thread may add to it. A freed seat is filled at once."""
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
        """Lets the agent work a little, and returns the seats whose episodes have ended."""
        asking = [runner for runner in self._runners if runner not in self._playing and runner.requests]
        self._queue.work([request for runner in asking for request in runner.requests])
        for runner in asking:
            if answers := self._queue.take(runner.requests):
                self._playing[runner] = self._threads.submit(runner.resume, answers)
        while self.waiting and len(self._runners) < self._size:
            self._runners.append(runner := self.waiting.popleft())
            self._playing[runner] = self._threads.submit(runner.resume, None)
        if self._waits:
            wait(self._playing.values())
        elif len(self._playing) == len(self._runners):
            wait(self._playing.values(), _GLANCE_SECONDS, FIRST_COMPLETED)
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
