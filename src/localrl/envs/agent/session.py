"""One run of the user's agent, seen as a series of requests."""

import threading
from collections.abc import Callable
from queue import Empty

from localrl.envs.agent.endpoint import Endpoint, Inbox
from localrl.envs.agent.exchange import Exchange
from localrl.envs.agent.program import Exit, Program
from localrl.envs.protocol import EnvFailure, EnvSession, StepResult, Verdict
from localrl.records import Action, Episode, Task


class AgentSession(EnvSession):
    """Starts the agent when its first request is wanted, and kills it when the episode ends."""

    def __init__(
        self,
        task: Task,
        opening: str,
        program: Program,
        endpoint: Endpoint,
        timeout: float,
        verdict: Callable[[Episode, Exit | None], Verdict],
    ) -> None:
        self.opening, self.timeout = opening, timeout
        self.inbox = Inbox()
        self.exit: Exit | None = None
        self._task, self._program, self._endpoint, self._verdict = task, program, endpoint, verdict
        self._lock = threading.Lock()
        self._kill: Callable[[], None] | None = None
        self._is_closed = False

    def next_request(self) -> Exchange | None:
        """None once the agent has exited, or has been silent for `timeout` seconds and so has no `exit`."""
        with self._lock:
            if self._is_closed:
                raise EnvFailure("The agent was stopped.")
            if self._kill is None:
                inbox, endpoint = self.inbox, self._endpoint
                endpoint.inboxes[inbox.key] = inbox
                self._kill = self._program.start(self._task, endpoint.base_url, inbox.key, inbox.events.put)
        try:
            event = self.inbox.events.get(timeout=self.timeout)
        except Empty:
            return None
        if self._is_closed:
            raise EnvFailure("The agent was stopped.")
        if isinstance(event, Exit):
            self.exit = event
            return None
        return event

    def step(self, action: Action) -> StepResult:
        raise AssertionError("The agent runs its own tools.")

    def finish(self, episode: Episode) -> Verdict:
        self.close()
        return self._verdict(episode, self.exit)

    def close(self) -> None:
        with self._lock:
            kill, self._kill, self._is_closed = self._kill, None, True
        if kill:
            kill()
        self._endpoint.inboxes.pop(self.inbox.key, None)
        self.inbox.close()
