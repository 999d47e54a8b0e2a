"""The episodes that are being played at once: replies in batches, and games in threads."""

from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from localrl.errors import RunError
from localrl.records import Episode
from localrl.rollout.asks import Agent
from localrl.rollout.routing import Queue
from localrl.rollout.rules import Rules
from localrl.rollout.seat import Seat

_FAILED_TASKS_IN_A_ROW = 4
_GLANCE_SECONDS = 0.1


class Table:
    def __init__(self, rules: Rules, agent: Agent, failing: set[str]) -> None:
        """`failing` has the tasks that have failed since any was last played, at this table or an earlier one."""
        self.waiting: deque[Seat] = deque()
        """Another thread may add to it. A freed seat is filled at once."""
        self._queue = Queue(agent, rules.agent.parallel)
        self._failing = failing
        self._size = rules.agent.parallel
        self._threads = ThreadPoolExecutor(self._size)
        self._seats: list[Seat] = []
        self._playing: dict[Seat, Future[None]] = {}
        chosen = rules.agent.wait_for_games
        # A sampler that takes whole batches would be handed a few replies at a time.
        self._waits = (rules.env.is_instant if chosen is None else chosen) or not getattr(agent, "continuous", False)

    def __bool__(self) -> bool:
        return bool(self._seats or self.waiting)

    def advance(self) -> list[Seat]:
        """Lets the agent work a little, and returns the seats whose episodes have ended."""
        asking = [seat for seat in self._seats if seat not in self._playing and seat.asks]
        self._queue.work([ask for seat in asking for ask in seat.asks])
        for seat in asking:
            if answers := self._queue.take(seat.asks):
                self._playing[seat] = self._threads.submit(seat.resume, answers)
        while self.waiting and len(self._seats) < self._size:
            self._seats.append(seat := self.waiting.popleft())
            self._playing[seat] = self._threads.submit(seat.resume, None)
        if self._waits:
            wait(self._playing.values())
        elif len(self._playing) == len(self._seats):
            wait(self._playing.values(), _GLANCE_SECONDS, FIRST_COMPLETED)
        for seat in [seat for seat, step in self._playing.items() if step.done()]:
            self._playing.pop(seat).result()
        ended = [seat for seat in self._seats if seat not in self._playing and not seat.asks]
        for seat in ended:
            self._seats.remove(seat)
            self.waiting.extend(seat.followers)
            if not seat.followers:
                self._watch_failures(seat.episode)
        return ended

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for seat in self._seats:
            if step := self._playing.get(seat):
                step.add_done_callback(lambda _, seat=seat: seat.close())  # type: ignore[misc]
            else:
                seat.close()

    def _watch_failures(self, episode: Episode) -> None:
        if not episode.failed:
            self._failing.clear()
            return
        self._failing.add(episode.task.id)
        if len(self._failing) >= _FAILED_TASKS_IN_A_ROW:
            raise RunError(f"{len(self._failing)} tasks in a row could not be played. The last: {episode.error}")
