"""The settings of `localrl serve`."""

import re
from typing import Self

from pydantic import Field, model_validator

from localrl.recipe.section import Section

TIERS = 4
ROUTED = "auto"
"""The model to ask for, to have the router choose."""


class MemberSettings(Section):
    target: str = Field(min_length=1, description="`ADDRESS#MODEL`, a GGUF file, an adapter or a model.")
    tier: int = Field(2, ge=1, le=TIERS, description="The highest demand that it is meant for.")
    api_key_env: str | None = Field(None, description="The environment variable that holds the key, if one is needed.")


class ServeSettings(Section):
    name: str = Field("localrl", description="The served model's name.")
    tier: int = Field(1, ge=1, le=TIERS, description="Its tier in the pool.")
    pool: dict[str, MemberSettings] = Field({}, description="Further models, by name.")
    router: str | None = Field(None, description="A refitted `router.json`. Null is the predictor that localrl ships.")
    temperature: float | None = Field(None, ge=0, description="Where a request has none. Null is that of `eval`.")
    max_hidden_steps: int = Field(
        8, ge=1, description="Harness calls and corrections before one reply, which must then come."
    )
    timeout: float = Field(600.0, gt=0, description="Seconds that an endpoint may be silent.")
    max_request_mb: float = Field(4.0, gt=0, description="A larger request is refused.")
    conversations: int = Field(1000, ge=1, description="The most that are remembered. The least recent goes first.")

    @model_validator(mode="after")
    def _distinct_members(self) -> Self:
        names, tiers = [self.name, *self.pool], [self.tier, *(member.tier for member in self.pool.values())]
        if odd := [name for name in names if not re.fullmatch(r"\w[\w.:/-]*", name) or name == ROUTED]:
            raise ValueError(f"a model cannot be named '{odd[0]}'")
        if len(set(names)) < len(names) or len(set(tiers)) < len(tiers):
            raise ValueError("each model needs a name and a tier of its own")
        return self
