"""One request, from its messages to the reply that is logged and remembered."""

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
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.schema import Recipe
from localrl.recipe.serving import ServeSettings
from localrl.records import Message
from localrl.rollout.requests import Agent
from localrl.rollout.runner import scaffolded
from localrl.rollout.scheduler import RoleRouter
from localrl.runs.redaction import Redactor
from localrl.serve.answering import Listener, ReplyLoop
from localrl.serve.client import ClientEnv, RequestSpec
from localrl.serve.history import History
from localrl.serve.log import Exchange, Log
from localrl.serve.memory import ConversationPosition, ReplyStore, StoredReply, new_call_id
from localrl.serve.notes import MemoryNotes, ServedWorkspace
from localrl.serve.requests import Feedback, GenerationOptions, Request, RequestError, bad_request
from localrl.serve.router import Route, Router
from localrl.serve.workspaces import FileWorkspace, WorkspaceStore


@dataclass(frozen=True)
class ServedReply:
    """A finished reply, with its route and usage."""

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
    """Answers chat requests and takes feedback, with no HTTP of its own. Any thread may call it."""

    def __init__(
        self,
        recipe: Recipe,
        client: ClientEnv,
        router: Router,
        experience: Experience,
        redact: Redactor,
        verifier: Agent | None = None,
        home: WorkspaceStore | None = None,
    ) -> None:
        self.recipe, self.router, self.redact, self.home = recipe, router, redact, home
        self.settings = recipe.serve or ServeSettings()
        self.log: Log | None = None
        self._client, self._experience, self._verifier = client, experience, verifier
        self._memory = ReplyStore(self.settings.conversations)
        self._notes = MemoryNotes(experience, redact, recipe.harness.capacity, self.settings.conversations)

    def reply(self, request: Request, listener: Listener | None = None, id: str = "") -> ServedReply:
        id = id or new_id()
        with self._memory.position_of(request) as position:
            try:
                spec = self._spec(request, self.recipe.harness)
                with self._workspace(position, spec) as workspace:
                    return self._reply(request, position, spec, workspace, listener or Listener(), id)
            except RequestError as refusal:
                failure = refusal
            except (InputError, RunError, OSError) as error:  # A workspace's file, or the model's memory.
                failure = RequestError(500, "server_error", str(error))
            if self.log:
                with suppress(RequestError):
                    self.log.error(id, position.conversation, failure)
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
        self,
        request: Request,
        position: ConversationPosition,
        spec: RequestSpec,
        workspace: Workspace,
        listener: Listener,
        id: str,
    ) -> ServedReply:
        started, harness = time.monotonic(), self.recipe.harness
        history = History(request.messages, position, spec)
        episode = history.episode(request.kind)
        history.show(workspace, isinstance(workspace, FileWorkspace) and workspace.has_files())
        if harness.scaffolds and (scaffold := self._experience.scaffold_for(request.kind)):
            episode.guidance = scaffolded(scaffold)
        route = self.router.route(request.model, episode.opening, len(request.offered), history.earlier_turns)
        previous = position.last if max(position.known, default=-1) > history.start else None
        if previous and route.model.name != request.model:
            route = previous.route  # A user's turn stays with one model.
        listener.routed(route.model.name)

        agent = RoleRouter(route.model.agent, {"verifier": self._verifier}) if self._verifier else route.model.agent
        first, seed = len(episode.turns), secrets.randbits(56) if request.seed is None else request.seed
        loop = ReplyLoop(episode, agent, self._options(request, spec), self._temperature(request), listener)
        if not loop.run(spec, workspace, seed, self.settings.max_hidden_steps):
            unaided = harness.model_copy(update={"mode": "off", "check_before_finishing": False})
            loop.run(self._spec(request, unaided), workspace, seed, 1)
        for call in episode.turns[-1].message.get("tool_calls", ()):
            call["id"] = new_call_id(position.conversation)
        (message, finish), turns = loop.finish(spec), episode.turns[first:]

        exchange = Exchange(episode, first, spec) if self.log else None
        stored = StoredReply(
            id,
            position.user,
            position.conversation,
            position.last,
            message,
            position.key_after(message),
            position.hidden_after(turns),
            [replace(turn, choice=None) for turn in turns],
            episode.guidance,
            workspace.belief,
            workspace.progress,
            route,
            exchange.mark() if exchange else (0, ""),
        )
        if self.log and exchange:
            details: dict[str, Any] = {"kind": request.kind} if request.kind else {}
            details |= {"previous": previous and previous.id, "finish_reason": finish, "usage": loop.usage}
            self.log.reply(stored, exchange, details | {"seconds": round(time.monotonic() - started, 3)})
        self._memory.keep(stored)
        calls = sum(turn.harness for turn in turns)
        return ServedReply(id, position.conversation, message, finish, route, loop.usage, len(turns) - 1, calls)

    @contextmanager
    def _workspace(self, position: ConversationPosition, spec: RequestSpec) -> Iterator[Workspace]:
        workspace = (
            FileWorkspace(spec.harness, spec.env.perceive, self.home, position.user, position.conversation)
            if self.home
            else ServedWorkspace(spec.harness, spec.env.perceive, self._notes, position.user)
        )
        if position.last:
            workspace.belief, workspace.progress = deepcopy((position.last.belief, position.last.progress))
        if not isinstance(workspace, FileWorkspace):
            yield workspace
            return
        if position.last and position.last.conversation != position.conversation:
            workspace.branch_from(position.last.conversation)
        try:
            yield workspace
        except BaseException:
            workspace.undo()
            raise

    def _spec(self, request: Request, harness: HarnessSettings) -> RequestSpec:
        return RequestSpec(self._client, request, self.recipe.agent, harness, has_env=self.recipe.env is not None)

    def _options(self, request: Request, spec: RequestSpec) -> GenerationOptions:
        usual = self.recipe.agent.max_reply_tokens if spec.in_commands else None
        passed_on = dict(request.model_extra or {})
        passed_on |= {"tool_choice": request.tool_choice} if request.tool_choice and request.offered else {}
        passed_on |= request.model_dump(include={"max_completion_tokens", "temperature"}, exclude_none=True)
        longest = request.max_completion_tokens or request.max_tokens or usual
        return GenerationOptions(longest, tuple(request.stop), passed_on, has_tools=bool(spec.env.tools))

    def _temperature(self, request: Request) -> float | None:
        scored = self.recipe.eval.temperature if self.recipe.eval else None
        return next((one for one in (request.temperature, self.settings.temperature, scored) if one is not None), None)
