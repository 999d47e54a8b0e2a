"""The settings of servers."""

import os
import re
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from localrl.errors import InputError
from localrl.recipe.section import Section


class AddressSettings(Section):
    base_url: str = Field(description="An OpenAI-compatible address, such as `http://localhost:11434/v1`.")
    api_key_env: str | None = Field(None, description="The environment variable that holds the key, if one is needed.")
    timeout: float = Field(120.0, gt=0, description="Seconds to wait for a reply.")

    @property
    def may_use_proxy(self) -> bool:
        """`HTTP_PROXY` would be handed the key and the prompts that are meant for a server on this machine."""
        url = urlsplit(self.base_url)
        return url.scheme == "https" or not re.fullmatch(r"localhost|127\.[\d.]+|0\.0\.0\.0|::1", url.hostname or "")

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, value: str) -> str:
        url = urlsplit(value)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("must be an address that starts with http:// or https://")
        if url.username or url.password or url.query:
            raise ValueError(
                "must hold no credentials or query, as it may be saved. Name the variable that holds a key"
            )
        return value


class EndpointSettings(AddressSettings):
    model: str = Field(min_length=1, description="The model's name at that address.")
    temperature: float = Field(0.7, ge=0, description="The sampling temperature.")
    max_tokens: int = Field(1024, ge=1, description="The most tokens in one of its replies.")


class ServerSettings(AddressSettings):
    folder: str = Field(description="Where adapters are written for the server to load.")
    folder_there: str | None = Field(None, description="That folder's path on the server, if it is another.")
    patience: float = Field(
        600.0, ge=0, description="Seconds to keep trying a server that fails, before the run stops."
    )


def key_in(variable: str, setting: str) -> str:
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError(f"{setting} names an environment variable that is not set.")
    return key
