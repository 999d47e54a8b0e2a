"""An ask of a served model, with what its client wants of the reply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from localrl.records import Message
from localrl.rollout.requests import CompletionRequest

ENDED = "finish_reason"
"""The key of a message under which an endpoint's own reason is kept, where that is none of the usual ones."""


@dataclass(frozen=True)
class GenerationOptions:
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
    wishes: GenerationOptions = field(default_factory=GenerationOptions)

    @classmethod
    def of(cls, ask: CompletionRequest, **changes: Any) -> "ServedRequest":
        return cls(**vars(ask) | changes)
