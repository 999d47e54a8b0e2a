"""The tools of an MCP server, through the official SDK."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from localrl.envs.own.call_cache import CallCache, EpisodeCache
from localrl.envs.own.grading import Grader
from localrl.envs.own.instance import LONGEST_RESULT
from localrl.envs.own.prompts import PromptsEnv
from localrl.envs.protocol import (
    EnvFailure,
    EnvSession,
    ParsedObservation,
    StepResult,
    Verdict,
    perceive_result,
    require_callable,
    require_tools,
)
from localrl.errors import InputError
from localrl.recipe.environments import McpSettings
from localrl.records import Action, Episode, Task, Tool, clipped

_SECONDS_TO_START = 120
_LONGEST_ERROR = 400


class McpEnv(PromptsEnv):
    """The environment of `env.name=mcp`: each row is a prompt, and each episode has its own connection."""

    is_instant = False
    several_calls = True

    def __init__(self, settings: McpSettings, rubric: Grader | None = None) -> None:
        if not find_spec("mcp"):
            raise InputError("env.name=mcp needs the MCP SDK. Install it with: pip install 'localrl[mcp]'")
        if missing := [name for name in settings.pass_env if name not in os.environ]:
            raise InputError(f"env.pass_env: the variable {missing[0]} is not set.")
        super().__init__(settings, rubric, runs_tools=True)
        self._settings, self.read_only, self._cache = settings, settings.read_only, CallCache(settings.read_only)
        try:
            with closing(_Connection(settings)) as connection:
                self.tools = connection.tools()
        except EnvFailure as failure:
            hint = "\nIf it needs a key or another environment variable, name that in env.pass_env."
            raise InputError(f"env.url: {failure}" if settings.url else f"env.command: {failure}{hint}") from None
        if not self.tools:
            raise InputError("The MCP server offers no tools.")
        for tool in self.tools:
            require_callable(tool, as_text=False)
        require_tools("env.read_only", settings.read_only, self.tools)

    def start(self, task: Task) -> EnvSession:
        question = super().start(task)
        return _Session(question, _Connection(self._settings), self._cache.for_episode(task, question.opening))

    @staticmethod
    def perceive(observation: str) -> ParsedObservation:
        return perceive_result(observation)


class _Session(EnvSession):
    def __init__(self, question: EnvSession, connection: "_Connection", cache: EpisodeCache) -> None:
        self.opening, self.history = question.opening, question.history
        self._question, self._connection, self._cache = question, connection, cache

    def step(self, action: Action) -> StepResult:
        return self._cache.step(action, self._connection.call)

    def finish(self, episode: Episode) -> Verdict | None:
        return self._question.finish(episode)

    def close(self) -> None:
        self._cache.close()
        self._connection.close()


class _Connection:
    """Opens on first use. With a command, that starts a server of its own, so no episode sees another's changes."""

    def __init__(self, settings: McpSettings) -> None:
        self._settings = settings
        self._stack = ExitStack()
        self._portal: Any = None
        self._client: Any = None
        self._log: Any = None

    def tools(self) -> list[Tool]:
        tools, cursor = list[Tool](), None
        with self._opened():
            while not tools or cursor:
                page = self._portal.call(lambda cursor=cursor: self._client.list_tools(cursor=cursor))
                tools, cursor = tools + list(map(_schema, page.tools)), page.next_cursor
                if not page.tools:
                    break
        return tools

    def call(self, action: Action) -> StepResult:
        """An error that the server answers with is the model's to read."""
        from mcp import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError

        with self._opened():
            try:
                result = self._portal.call(
                    self._client.call_tool, action.name, action.arguments, self._settings.timeout
                )
            except (ConnectionClosedError, RequestTimeoutError, SessionNotFoundError):
                raise
            except MCPError as error:
                return StepResult(clipped(str(error), LONGEST_RESULT), valid=False)
        texts = [block.text if block.type == "text" else _other(block) for block in result.content]
        if not texts and result.structured_content is not None:
            texts = [json.dumps(result.structured_content, ensure_ascii=False)]
        text = clipped("\n".join(texts), LONGEST_RESULT).encode(errors="replace").decode()
        return StepResult(text, valid=not result.is_error)

    def close(self) -> None:
        with suppress(Exception):  # A connection that has failed raises that again.
            self._stack.close()

    @contextmanager
    def _opened(self) -> Iterator[None]:
        try:
            if self._client is None:
                self._open()
            yield
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            problem = f"The MCP server failed: {type(cause).__name__}: {str(cause).rstrip('.')}. {self._last_line()}"
            raise EnvFailure(clipped(problem.strip(), _LONGEST_ERROR)) from None

    def _open(self) -> None:
        from anyio.from_thread import start_blocking_portal
        from mcp import Client, StdioServerParameters, stdio_client

        server: Any = self._settings.url
        if words := self._settings.command:
            self._log = self._stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
            named = {name: os.environ[name] for name in self._settings.pass_env}  # The SDK adds its harmless few.
            parameters = StdioServerParameters(command=words[0], args=words[1:], env=named)
            server = stdio_client(parameters, self._log)
        self._portal = self._stack.enter_context(start_blocking_portal())
        client = Client(server, read_timeout_seconds=self._settings.timeout + _SECONDS_TO_START)
        self._client = self._stack.enter_context(self._portal.wrap_async_context_manager(client))

    def _last_line(self) -> str:
        if self._log is None:
            return ""
        self._log.seek(0)
        return str(self._log.read().strip().rpartition("\n")[2])


def _schema(tool: Any) -> Tool:
    parameters = dict(tool.input_schema)
    parameters.setdefault("properties", {})
    described = {"description": tool.description} if tool.description else {}
    return {"type": "function", "function": {"name": tool.name, **described, "parameters": parameters}}


def _other(block: Any) -> str:
    return getattr(getattr(block, "resource", None), "text", None) or f"[{block.type} content, which is not shown]"
