"""Drives many episodes at once: replies in batches, and games in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from localrl.envs.protocol import EnvFailure, Game
from localrl.errors import RunError
from localrl.harness.consolidation import consolidate
from localrl.harness.experience import Experience
from localrl.records import Action, Episode, Task
from localrl.rollout.loop import Agent, Ask, Rules, play

_FAILED_TASKS_IN_A_ROW = 4


class Driver:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._failing: set[str] = set()

    def play(
        self,
        jobs: Iterable[tuple[Task, int]],
        agent: Agent,
        experience: Experience,
        on_end: Callable[[Episode], None] = lambda episode: None,
    ) -> list[Episode]:
        """Plays each task with its seed, and returns the episodes in that order. A freed seat is filled at once."""
        waiting = deque(_Seat(self.rules, task, experience, seed) for task, seed in jobs)
        episodes = [seat.episode for seat in waiting]
        seats: list[_Seat] = []
        threads = ThreadPoolExecutor(self.rules.agent.parallel)
        try:
            while seats or waiting:
                replies = agent.reply([seat.ask for seat in seats if seat.ask]) if seats else []
                work = {seat: threads.submit(seat.resume, reply) for seat, reply in zip(seats, replies, strict=False)}
                while waiting and len(seats) < self.rules.agent.parallel:
                    seats.append(waiting.popleft())
                    work[seats[-1]] = threads.submit(seats[-1].resume, None)
                for seat, future in work.items():
                    future.result()
                    if seat.ask is None:
                        self._watch_failures(seat.episode)
                        on_end(seat.episode)
                seats = [seat for seat in seats if seat.ask]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return episodes

    def one_at_a_time(self) -> "Driver":
        """For a runtime that caches one conversation."""
        rules = self.rules
        return Driver(Rules(rules.env, rules.agent.model_copy(update={"parallel": 1}), rules.harness))

    def learn(self, experience: Experience, episodes: Sequence[Episode]) -> Experience:
        """The experience for the next training batch."""
        harness = self.rules.harness
        if harness.mode == "off" or not harness.experience:
            return experience
        return consolidate(experience, episodes, self.rules.env.perceive, harness.capacity)

    def _watch_failures(self, episode: Episode) -> None:
        self._failing = self._failing | {episode.task.id} if episode.failed else set()
        if len(self._failing) >= _FAILED_TASKS_IN_A_ROW:
            raise RunError(f"{len(self._failing)} tasks in a row could not be played. The last: {episode.error}")


class _Seat:
    """An episode and its game."""

    def __init__(self, rules: Rules, task: Task, experience: Experience, seed: int) -> None:
        self.episode = Episode(task, rules.env.max_steps, rules.system)
        self.ask: Ask | None = None
        self._env = rules.env
        self._play = play(self.episode, rules, experience, seed)
        self._game: Game | None = None

    def resume(self, reply: Any) -> None:
        """Runs until the next reply is needed, or to the end, where `ask` is None."""
        self.ask = None
        try:
            if self._game is None:
                self._game = self._env.start(self.episode.task)
                self.episode.opening = self._game.opening
            request = self._play.send(reply)
            while isinstance(request, Action):
                request = self._play.send(self._game.step(request))
            self.ask = request
        except StopIteration:
            pass
        except EnvFailure as failure:
            self.episode.ending, self.episode.error = "failed", str(failure)
        if self.ask is None and self._game:
            self._game.close()
