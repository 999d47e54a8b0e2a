"""Plays an environment's tasks as a client of the server, which knows nothing of the harness."""

from collections.abc import Callable, Sequence
from typing import Any

from localrl.chat.wire import from_wire, to_wire
from localrl.harness.experience import Experience
from localrl.recipe.harness import HarnessSettings
from localrl.records import Ending, Episode
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest, ThreadedAgent
from localrl.rollout.runner import EpisodeJob
from localrl.serve.requests import NO_VALID_CALL, RequestError

Complete = Callable[[dict[str, Any]], dict[str, Any]]
"""From a request's body to a chat completion."""
_ENDINGS: dict[str, Ending] = {"context_length_exceeded": "out_of_context", NO_VALID_CALL: "stuck"}


class EnvClient(ThreadedAgent):
    """An agent that plays through the server. Hidden steps count against an episode's limit, as in `localrl eval`."""

    def __init__(self, complete: Complete, conversations: str, **fields: Any) -> None:
        """`conversations` starts their ids, and `fields` go in every request.

        Each episode is a user of its own, so that no score depends on what another episode has noted.
        """
        self.last_ids: dict[int, str] = {}
        """By an episode's `id()`."""
        self._complete, self._conversations, self._fields = complete, conversations, fields
        self._names: dict[int, str] = {}

    def play(self, engine: RolloutEngine, jobs: Sequence[EpisodeJob]) -> list[Episode]:
        return engine.under(HarnessSettings(mode="off")).play(jobs, self, Experience())

    def _reply(self, request: CompletionRequest) -> Completion | CompletionError:
        episode = request.episode
        name = self._names.setdefault(id(episode), f"{self._conversations}-{request.seed:x}")
        body = {"messages": to_wire(request.messages), "tools": list(request.tools), "seed": request.seed, "user": name}
        body |= self._fields
        try:
            answer = self._complete(body | {"metadata": {"conversation": name, "kind": episode.task.kind}})
        except RequestError as refusal:
            ending = _ENDINGS.get(refusal.code)
            return CompletionError(ending) if ending else CompletionError("failed", str(refusal))
        self.last_ids[id(episode)], (choice,) = answer["id"], answer["choices"]
        episode.max_steps -= answer["localrl"]["hidden_steps"]
        episode.spend(served_calls=answer["localrl"]["harness_calls"])
        if episode.steps_left < 1:
            return CompletionError("out_of_steps")
        return Completion(from_wire(choice["message"]), cut_off=choice["finish_reason"] == "length")
