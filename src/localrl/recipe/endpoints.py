"""The settings of servers."""

import os
import re
from urllib.parse import urlsplit

from pydantic import field_validator

from localrl.errors import InputError
from localrl.recipe.section import FOLDER, MAY_CHANGE, Section, setting


class AddressSettings(Section):
    """How to reach an OpenAI-compatible server."""

    base_url: str = setting(..., "An OpenAI-compatible address, such as `http://localhost:11434/v1`.")
    api_key_env: str | None = setting(
        None, "The environment variable that holds the key, if one is needed.", MAY_CHANGE
    )
    timeout: float = setting(120.0, "Seconds to wait for a reply.", MAY_CHANGE, gt=0)

    @property
    def may_use_proxy(self) -> bool:
        """`HTTP_PROXY` would be handed the key and the prompts that are meant for a server on this machine."""
        url = urlsplit(self.base_url)
        return url.scheme == "https" or not re.fullmatch(r"localhost|127\.[\d.]+|0\.0\.0\.0|::1", url.hostname or "")

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, value: str) -> str:
        return plain_address(value)


class EndpointSettings(AddressSettings):
    """A model behind an OpenAI-compatible server."""

    model: str = setting(..., "The model's name at that address.", min_length=1)
    temperature: float = setting(0.7, "The sampling temperature.", ge=0)
    max_tokens: int = setting(1024, "The most tokens in one of its replies.", ge=1)


class GraderSettings(EndpointSettings):
    """[A model that grades each final answer](agent.md#grade-with-a-model) from 0 to 1."""

    rubric: str = setting(..., "What makes an answer good, in plain words.", min_length=1)
    temperature: float = setting(0.0, "The sampling temperature.", ge=0)
    max_chars: int = setting(
        16000, "The most characters that it is shown: half for the record, and a quarter for each answer.", ge=500
    )


class ServerSettings(AddressSettings):
    """A vLLM server that samples rollouts."""

    folder: str = setting(..., "Where adapters are written for the server to load.", FOLDER)
    folder_there: str | None = setting(None, "That folder's path on the server, if it is another.")
    patience: float = setting(600.0, "Seconds to keep trying a server that fails, before the run stops.", ge=0)


def key_in(variable: str, setting: str) -> str:
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError(f"{setting} names an environment variable that is not set.")
    return key


def plain_address(value: str) -> str:
    url = urlsplit(value)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("must be an address that starts with http:// or https://")
    if url.username or url.password or url.query:
        raise ValueError("must hold no credentials or query, as it may be saved. Name the variable that holds a key")
    return value
