"""The settings of `localrl serve`."""

import re
from typing import Self

from pydantic import model_validator

from localrl.recipe.section import FILE, TARGET, Limit, Section, setting

TIERS = 4
ROUTED = "auto"
"""The model to ask for, to have the router choose."""


class MemberSettings(Section):
    """A further model that the server can route requests to."""

    target: str = setting(..., "`ADDRESS#MODEL`, a run, a GGUF file, an adapter or a model.", TARGET, min_length=1)
    tier: int = setting(2, "The hardest tier of requests that it is meant for.", ge=1, le=TIERS)
    api_key_env: str | None = setting(None, "The environment variable that holds the key, if one is needed.")


class ServeSettings(Section):
    """The server that [`localrl serve`](serving.md) starts."""

    name: str = setting("localrl", "The served model's name.")
    tier: int = setting(1, "Its tier in the pool.", ge=1, le=TIERS)
    pool: dict[str, MemberSettings] = setting({}, "Further models, by name. Each needs a tier of its own.")
    router: str | None = setting(None, "A refitted `router.json`. Null uses the bundled weights.", FILE)
    temperature: float | None = setting(
        None,
        "For requests that set none. Null uses `eval.temperature`, or with no `eval`, 0.7 or the endpoint's own.",
        ge=0,
    )
    max_hidden_steps: int = setting(8, "The most harness calls and corrections before the model must reply.", ge=1)
    timeout: float = setting(600.0, "Seconds that an endpoint may be silent.", gt=0)
    max_request_mb: float = setting(4.0, "A larger request is refused.", Limit(1024), gt=0)
    conversations: int = setting(1000, "The most conversations to remember. The least recent is dropped first.", ge=1)

    @model_validator(mode="after")
    def _distinct_members(self) -> Self:
        names, tiers = [self.name, *self.pool], [self.tier, *(member.tier for member in self.pool.values())]
        if odd := [name for name in names if not re.fullmatch(r"\w[\w.:/-]*", name) or name == ROUTED]:
            raise ValueError(f"a model cannot be named '{odd[0]}'")
        if len(set(names)) < len(names) or len(set(tiers)) < len(tiers):
            raise ValueError("each model needs a name and a tier of its own")
        return self
