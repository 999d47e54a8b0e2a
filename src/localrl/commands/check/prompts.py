"""Differences between the prompts that SFT learns on, those that the model plays with, and those that Ollama shows."""

import json
from collections.abc import Iterator, Sequence
from os.path import commonprefix

from localrl.chat.format import ChatFormat, RenderError
from localrl.chat.ollama_form import dropped_keys, shown_messages, shown_tools
from localrl.records import Message, Tool

Prompt = tuple[Sequence[Message], Sequence[Tool]]
_BEFORE, _AFTER = 30, 60


def between_stages(learned: Sequence[Prompt], played: Prompt, ollama_form: bool) -> Iterator[str]:
    """The data may be a mixture, so it differs only if none of it has the episode's system prompt, or its tools."""
    if not learned:
        return
    messages, tools = played
    if _system(messages) not in (systems := [_system(one) for one, _ in learned]):
        yield f"The system prompt of sft.data is not the one in play. {_contrast(systems[0], _system(messages))}"
    offered = [_text(own, ollama_form) for _, own in learned]
    if _text(tools, ollama_form) not in offered:
        names = [[tool["function"]["name"] for tool in one] for one in (learned[0][1], tools)]
        listed = "SFT has {}, and play has {}.".format(*(", ".join(one) or "none" for one in names))
        detail = listed if names[0] != names[1] else _contrast(offered[0], _text(tools, ollama_form))
        yield f"The tools of sft.data are not those in play. {detail}"


def from_ollama(prompts: Sequence[Prompt], chat: ChatFormat) -> Iterator[str]:
    """What would fail the check of an Ollama build, which lets the keys of a schema be in any order."""
    if chat.ollama_form:
        return
    for messages, tools in prompts:
        try:
            texts = [chat.render(one, tools, chat.thinking) for one in (messages, shown_messages(messages, tools))]
        except RenderError:
            continue
        if dropped := dropped_keys(tools):
            cause = f"it drops {', '.join(dropped)} from the tools' schemas"
        elif texts[0] != texts[1]:
            cause = "it reorders a call's arguments, or joins two messages"
        else:
            continue
        yield f"Ollama will not show the prompts of training, as {cause}. Set agent.ollama_form=true."
        return


def _system(messages: Sequence[Message]) -> str:
    return str(messages[0]["content"]) if messages[0]["role"] == "system" else ""


def _text(tools: Sequence[Tool], ollama_form: bool) -> str:
    return json.dumps(shown_tools(tools) if ollama_form else list(tools), ensure_ascii=False)


def _contrast(learned: str, played: str) -> str:
    same = len(commonprefix([learned, played]))  # noqa: RUF071  These are no paths.
    start, end = max(same - _BEFORE, 0), same + _AFTER
    return f"SFT has {learned[start:end]!r} where play has {played[start:end]!r}."
