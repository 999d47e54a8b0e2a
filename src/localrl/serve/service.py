"""One request, from its messages to the reply that is logged and remembered. Any thread may call it."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from localrl.errors import InputError, RunError
from localrl.harness.experience import Experience
from localrl.harness.workspace import Workspace
from localrl.recipe.schema import Recipe
from localrl.recipe.serving import ServeSettings
from localrl.records import Message
from localrl.rollout.requests import Agent
from localrl.rollout.runner import scaffolded
from localrl.rollout.scheduler import RoleRouter
from localrl.runs.redaction import Redactor
from localrl.serve.answering import Answering, Listener
from localrl.serve.client import Client, Terms
from localrl.serve.failures import RequestError, bad_request
from localrl.serve.history import History
from localrl.serve.log import Exchange, Log
from localrl.serve.memory import Kept, Memory, Place, new_call_id
from localrl.serve.notes import MemoryNotes, ServedWorkspace
from localrl.serve.options import GenerationOptions
from localrl.serve.requests import Feedback, Request
from localrl.serve.router import Route, Router
from localrl.serve.workspaces import FileWorkspace, Home


@dataclass(frozen=True)
class Served:
    id: str
    conversation: str
    message: Message
    finish_reason: str
    route: Route
    usage: dict[str, int]
    hidden_steps: int
    harness_calls: int


def new_id() -> str:
    return f"chatcmpl-{secrets.token_hex(12)}"


class Service:
    def __init__(
        self,
        recipe: Recipe,
        client: Client,
        router: Router,
        experience: Experience,
        redact: Redactor,
        verifier: Agent | None = None,
        home: Home | None = None,
    ) -> None:
        self.recipe, self.router, self.redact, self.home = recipe, router, redact, home
        self.settings = recipe.serve or ServeSettings()
        self.log: Log | None = None
        self._client, self._experience, self._verifier = client, experience, verifier
        self._memory = Memory(self.settings.conversations)
        self._notes = MemoryNotes(experience, redact, recipe.harness.capacity, self.settings.conversations)

    def reply(self, request: Request, listener: Listener | None = None, id: str = "") -> Served:
        id = id or new_id()
        with self._memory.place_of(request) as place:
            try:
                terms = Terms(self._client, self.recipe, request, self.recipe.harness)
                with self._workspace(place, terms) as workspace:
                    return self._reply(request, place, terms, workspace, listener or Listener(), id)
            except RequestError as refusal:
                failure = refusal
            except (InputError, RunError, OSError) as error:  # A workspace's file, or the model's memory.
                failure = RequestError(500, "server_error", str(error))
            if self.log:
                with suppress(RequestError):
                    self.log.error(id, place.conversation, failure)
            raise failure

    def take(self, feedback: Feedback) -> str:
        """Returns the id of the reply that it is about."""
        if self.log is None:
            raise RequestError(400, "logging_is_off", "Feedback goes in the log. Start the server with --log DIR.")
        latest = self._memory.latest(feedback.conversation or "", feedback.user)
        if len(latest) > 1:
            raise bad_request("user", "Several users have a conversation of that name. Name the 'user' too.")
        id = feedback.id or (latest[0].id if latest else "")
        said = feedback.model_dump(exclude={"id", "conversation", "user"}, exclude_none=True)
        if not id or not self.log.feedback(id, said):
            raise RequestError(404, "not_found", "There is no such reply.", "id" if feedback.id else "conversation")
        return id

    def _reply(
        self, request: Request, place: Place, terms: Terms, workspace: Workspace, listener: Listener, id: str
    ) -> Served:
        started, harness = time.monotonic(), self.recipe.harness
        history = History(request.messages, place, terms)
        episode = history.episode(request.kind)
        history.show(workspace, isinstance(workspace, FileWorkspace) and workspace.has_files())
        if harness.scaffolds and (scaffold := self._experience.scaffold_for(request.kind)):
            episode.guidance = scaffolded(scaffold)
        route = self.router.route(request.model, episode.opening, len(request.offered), history.earlier_turns)
        previous = place.last if max(place.known, default=-1) > history.start else None
        if previous and route.member.name != request.model:
            route = previous.route  # A user's turn stays with one model.
        listener.routed(route.member.name)

        agent = RoleRouter(route.member.agent, {"verifier": self._verifier}) if self._verifier else route.member.agent
        first, seed = len(episode.turns), secrets.randbits(56) if request.seed is None else request.seed
        answering = Answering(episode, agent, self._wishes(request, terms), self._temperature(request), listener)
        if not answering.run(terms, workspace, seed, self.settings.max_hidden_steps):
            unaided = harness.model_copy(update={"mode": "off", "check_before_finishing": False})
            answering.run(Terms(self._client, self.recipe, request, unaided), workspace, seed, 1)
        for call in episode.turns[-1].message.get("tool_calls", ()):
            call["id"] = new_call_id(place.conversation)
        (message, finish), turns = answering.finish(terms), episode.turns[first:]

        exchange = Exchange(episode, first, terms) if self.log else None
        kept = Kept(
            id,
            place.user,
            place.conversation,
            place.last,
            message,
            place.key_after(message),
            place.hidden_after(turns),
            [replace(turn, choice=None) for turn in turns],
            episode.guidance,
            workspace.belief,
            workspace.progress,
            route,
            exchange.mark() if exchange else (0, ""),
        )
        if self.log and exchange:
            details: dict[str, Any] = {"kind": request.kind} if request.kind else {}
            details |= {"previous": previous and previous.id, "finish_reason": finish, "usage": answering.usage}
            self.log.reply(kept, exchange, details | {"seconds": round(time.monotonic() - started, 3)})
        self._memory.keep(kept)
        calls = sum(turn.harness for turn in turns)
        return Served(id, place.conversation, message, finish, route, answering.usage, len(turns) - 1, calls)

    @contextmanager
    def _workspace(self, place: Place, terms: Terms) -> Iterator[Workspace]:
        workspace = (
            FileWorkspace(terms.harness, terms.env.perceive, self.home, place.user, place.conversation)
            if self.home
            else ServedWorkspace(terms.harness, terms.env.perceive, self._notes, place.user)
        )
        if place.last:
            workspace.belief, workspace.progress = deepcopy((place.last.belief, place.last.progress))
        if not isinstance(workspace, FileWorkspace):
            yield workspace
            return
        if place.last and place.last.conversation != place.conversation:
            workspace.branch_from(place.last.conversation)
        try:
            yield workspace
        except BaseException:
            workspace.undo()
            raise

    def _wishes(self, request: Request, terms: Terms) -> GenerationOptions:
        usual = self.recipe.agent.max_reply_tokens if terms.in_commands else None
        passed_on = dict(request.model_extra or {})
        passed_on |= {"tool_choice": request.tool_choice} if request.tool_choice and request.offered else {}
        passed_on |= request.model_dump(include={"max_completion_tokens", "temperature"}, exclude_none=True)
        longest = request.max_completion_tokens or request.max_tokens or usual
        return GenerationOptions(longest, tuple(request.stop), passed_on, has_tools=bool(terms.env.tools))

    def _temperature(self, request: Request) -> float | None:
        scored = self.recipe.eval.temperature if self.recipe.eval else None
        return next((one for one in (request.temperature, self.settings.temperature, scored) if one is not None), None)
