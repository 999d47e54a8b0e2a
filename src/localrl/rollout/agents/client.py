"""From an address on the command line to an endpoint's settings, and from those to a client."""

from typing import Any

import openai
from pydantic import ValidationError

from localrl.errors import InputError
from localrl.recipe.endpoints import EndpointSettings, key_in
from localrl.recipe.schema import Recipe

_SCORED_SECONDS = 1800.0
"""A server may answer the waiting episodes one after another."""


class _Client(openai.OpenAI):
    """OpenAI's client, less the headers that it takes from `OPENAI_*` variables and would send to any address."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        json = "application/json"
        return {"Accept": json, "Content-Type": json, "User-Agent": self.user_agent, **self.auth_headers}


def client_of(settings: EndpointSettings, key_setting: str) -> openai.OpenAI:
    """It sends the key that the settings name, and nothing else from the environment."""
    key = key_in(settings.api_key_env, key_setting) if settings.api_key_env else "no-key"
    transport = openai.DefaultHttpxClient(trust_env=settings.may_use_proxy)
    return _Client(base_url=settings.base_url, api_key=key, timeout=settings.timeout, http_client=transport)


def named_endpoint(address: str, model: str | None, api_key_env: str | None, **others: Any) -> EndpointSettings:
    """With no `model`, the endpoint must have just one."""
    try:
        settings = EndpointSettings(base_url=address, model=model or "unnamed", api_key_env=api_key_env, **others)
    except ValidationError as error:
        raise InputError(f"The endpoint {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    return settings if model else settings.model_copy(update={"model": _only_model(settings)})


def scored_endpoint(address: str, model: str | None, api_key_env: str | None, recipe: Recipe) -> EndpointSettings:
    """The settings for playing a recipe's evaluation."""
    temperature, longest = recipe.eval.temperature if recipe.eval else 0.0, recipe.agent.max_reply_tokens
    return named_endpoint(
        address, model, api_key_env, temperature=temperature, max_tokens=longest, timeout=_SCORED_SECONDS
    )


def _only_model(settings: EndpointSettings) -> str:
    try:
        names = [model.id for model in client_of(settings, "--api-key-env").models.list().data or ()]
    except (openai.APIError, AttributeError) as error:
        raise InputError(
            f"{settings.base_url} did not list its models ({type(error).__name__}). "
            "Check that it runs and ends in /v1, or name one with --model."
        ) from None
    if len(names) != 1:
        listed = ", ".join(names[:20])
        raise InputError(f"{settings.base_url} has {len(names)} models. Name one after a #, or with --model: {listed}")
    return names[0]
