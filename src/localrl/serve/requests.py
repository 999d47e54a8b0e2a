"""A client's requests: their validation, their errors, and the generation options that they give a model."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from localrl.chat.wire import from_wire
from localrl.data.tools import schemas_of
from localrl.data.transcripts import order_results
from localrl.recipe.section import first_problem
from localrl.records import Message, Tool
from localrl.rollout.requests import CompletionRequest
from localrl.rows.row import require_sound

CONVERSATION = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_MOST_MESSAGES, _MOST_TOOLS, _MOST_STOPS = 10_000, 1000, 100
ENDED = "finish_reason"
"""The key of a message under which an endpoint's own reason is kept, where that is none of the usual ones."""
NO_VALID_CALL = "no_valid_call"
"""The model's mistake, unlike other failures."""
Body = TypeVar("Body", bound=BaseModel)


class RequestError(Exception):
    """Why a request gets no reply, with the HTTP status to answer it with."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        """In OpenAI's form."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def bad_request(param: str | None, message: str) -> RequestError:
    return RequestError(400, "invalid_value", message, param)


def hung_up() -> RequestError:
    return RequestError(499, "client_closed_request", "The client hung up.")


class Request(BaseModel):
    """A chat completion request. Fields that are not listed here are passed on to an endpoint."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[Any] = Field(min_length=1, max_length=_MOST_MESSAGES)
    model: str = ""
    tools: list[Any] = Field([], max_length=_MOST_TOOLS)
    tool_choice: Any = None
    temperature: float | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: list[str] = Field([], max_length=_MOST_STOPS)
    seed: int | None = None
    n: int = Field(1, ge=1, le=1)
    stream: bool = False
    stream_options: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    user: str = ""

    @property
    def owner(self) -> str:
        """Whose notes and conversations it reaches. OpenAI's newer name for `user` counts too."""
        return self.user or str((self.model_extra or {}).get("safety_identifier") or "")

    @property
    def conversation(self) -> str:
        return str(self.metadata.get("conversation") or "")

    @property
    def kind(self) -> str:
        return str(self.metadata.get("kind") or "")[:200]

    @property
    def offered(self) -> list[Tool]:
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        if isinstance(function, dict):
            return [tool for tool in self.tools if tool["function"]["name"] == function.get("name")]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or (isinstance(self.tool_choice, dict) and "function" in self.tool_choice)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("tools")
    @classmethod
    def _functions(cls, tools: list[Any]) -> list[Tool]:
        schemas = schemas_of(tools)
        if not all(isinstance(tool["function"].get("parameters", {}), dict) for tool in schemas):
            raise ValueError("a tool's parameters are not a JSON schema")
        return schemas

    @field_validator("messages")
    @classmethod
    def _chat(cls, raw: list[Any]) -> list[Message]:
        messages, awaited = list[Message](), 0
        for index, one in enumerate(raw):
            try:
                messages.append(message := _with_ids(from_wire(_as_text(one)), one))
                if (message["role"] == "tool") != bool(awaited):
                    raise ValueError("a call before it has no result" if awaited else "no call awaits this result")
            except ValueError as error:
                raise ValueError(f"message {index}: {error}") from None
            awaited = awaited - 1 if awaited else len(message.get("tool_calls", ()))
        if awaited or messages[-1]["role"] == "assistant":
            raise ValueError("they must end with the user's message, or with a result for every call")
        if not any(message["role"] == "user" for message in messages):
            raise ValueError("none is the user's")
        order_results(messages)
        return messages

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.conversation and not CONVERSATION.fullmatch(self.conversation):
            raise ValueError("a conversation's id is up to 128 letters, digits, underscores and, not first, . or -")
        if self.must_call and not self.offered:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        if used := [name for name in ("functions", "logprobs", "audio") if (self.model_extra or {}).get(name)]:
            raise ValueError(f"'{used[0]}' is not supported")
        return self


class Feedback(BaseModel):
    """A client's rating of a reply or a conversation."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    id: str | None = None
    conversation: str | None = None
    user: str | None = None
    score: float | None = Field(None, ge=0, le=1)
    kind: str | None = Field(None, max_length=200)
    comment: str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.id) == bool(self.conversation):
            raise ValueError("name either a completion's 'id' or a 'conversation'")
        if self.score is None and not self.kind and not self.comment:
            raise ValueError("give a 'score' from 0 to 1, a 'kind' or a 'comment'")
        return self


@dataclass(frozen=True)
class GenerationOptions:
    """How a client wants its reply generated, and the callbacks that stream or cancel it."""

    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    passed_on: dict[str, Any] = field(default_factory=dict)
    """Fields of the request that only an endpoint can honour."""
    wanted: Callable[[], bool] = lambda: True
    """False once the client has gone."""
    watch: Callable[[Message], None] | None = None
    """Is shown the unfinished reply."""
    has_tools: bool = False
    """Whether the client has any. If not, only a call of the harness is a call."""


@dataclass(frozen=True, eq=False)
class ServedRequest(CompletionRequest):
    """A completion request that carries a client's generation options."""

    options: GenerationOptions = field(default_factory=GenerationOptions)


def checked(kind: type[Body], body: Any) -> Body:
    """A null is a field left out."""
    if not isinstance(body, dict):
        raise bad_request(None, "The body must be a JSON object.")
    try:
        require_sound(body)
        return kind.model_validate({name: value for name, value in body.items() if value is not None})
    except ValidationError as error:
        param, problem = first_problem(error)
        raise bad_request(param or None, f"{param or 'request'}: {problem}.") from None
    except ValueError as error:
        raise bad_request(None, f"request: {error}.") from None


def _as_text(raw: Any) -> Any:
    """Each part of a content starts a line, and a refusal is what the assistant said."""
    if not isinstance(raw, dict):
        return raw
    content = raw.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text", part.get("refusal")) for part in content]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else content
    return raw | {"content": content or raw.get("refusal") or content}


def _with_ids(message: Message, raw: dict[str, Any]) -> Message:
    for call, written in zip(message.get("tool_calls", ()), raw.get("tool_calls") or (), strict=False):
        call |= {"id": str(written["id"])} if written.get("id") else {}
    answers = message["role"] == "tool" and raw.get("tool_call_id")
    return message | {"tool_call_id": str(answers)} if answers else message
