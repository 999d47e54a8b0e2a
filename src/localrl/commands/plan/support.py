"""Which fast paths, kinds of reply and builds a model will get, from its configuration and its tokenizer."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise

from localrl.chat.format import ChatFormat
from localrl.errors import InputError
from localrl.export.converter import find_converter, is_fetched, require_architecture
from localrl.export.ollama.template import go_template
from localrl.export.plan import require_mergeable
from localrl.models.source import open_text_config, sharing_obstacle
from localrl.recipe.model import AgentSettings, ModelSettings
from localrl.runtime.loading import load_chat


def support_of(model: ModelSettings, agent: AgentSettings, converter: str | None) -> dict[str, str | None]:
    """For each feature, why the model will not have it, or None if it will.

    `gguf` is left out until llama.cpp's converter has been fetched.
    """

    @cache
    def chat() -> ChatFormat:
        return load_chat(model, agent, tools=True, quiet=True)

    def tools() -> None:
        if chat().parser is None:
            raise InputError("localrl cannot read the calls that its template writes.")

    def thinking() -> None:
        if not chat().renders_reasoning:
            raise InputError("Its template has no place for thinking.")

    checks: dict[str, Callable[[], object]] = {"tools": tools, "thinking": thinking}
    checks["merged"] = lambda: require_mergeable(model.name)
    if converter or is_fetched():
        checks["gguf"] = lambda: require_architecture(find_converter(converter), model.name)
    checks["ollama"] = lambda: go_template(chat(), agent.thinking, bos="")
    causes = {name: _refusal(check) for name, check in checks.items()}
    builds = [name for name in ("merged", "gguf", "ollama") if name in causes]
    for under, build in pairwise(builds):
        causes[build] = causes[under] or causes[build]
    obstacle = sharing_obstacle(open_text_config(model.name), model.max_length)
    return {"shared_prefixes": obstacle and f"{obstacle.capitalize()}."} | causes


def _refusal(check: Callable[[], object]) -> str | None:
    try:
        check()
    except InputError as error:
        return str(error)
    return None
