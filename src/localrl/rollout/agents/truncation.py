"""Finds out when Ollama has shortened a prompt, which it does in silence where other servers give an error."""

import secrets
from collections.abc import Callable
from itertools import takewhile
from typing import Any

Body = dict[str, Any]


def was_truncated(request: Body, answer: Body, complete: Callable[[Body], Body]) -> bool:
    """Whether the prompt, with what `answer` says was written, is over the context of an Ollama server.

    `answer` is a chat completion or a chunk of one, and `complete` posts a request to the same route. Other servers
    are asked nothing.

    Ollama's /v1 has no switch for this, and counts only the tokens that it kept. But it drops the oldest messages
    first, and can render a prompt without running the model. So a marked exchange as long as the reply is put before
    the conversation. If that is still in the rendered prompt, everything had room.
    """
    if answer.get("system_fingerprint") != "fp_ollama":
        return False
    mark, written = f"mark{secrets.randbelow(10**6)}", (answer.get("usage") or {}).get("completion_tokens") or 0
    marked = [{"role": "user", "content": mark + " a" * written}, {"role": "assistant", "content": "."}]
    system = list(takewhile(lambda message: message["role"] == "system", request["messages"]))
    messages = [*system, *marked, *request["messages"][len(system) :]]
    shaping = {name: request[name] for name in ("model", "tools", "reasoning_effort") if name in request}
    rendered = complete(shaping | {"messages": messages, "max_tokens": 1, "_debug_render_only": True})
    # A model that Ollama only forwards to renders nothing here.
    return mark not in (rendered.get("_debug_info") or {}).get("rendered_template", mark)
