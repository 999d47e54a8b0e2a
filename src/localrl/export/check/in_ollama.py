"""Checks a Modelfile in an Ollama of our own: its prompts, its token counts, and its replies beside llama.cpp's."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message, calls_in, string_tool
from localrl.errors import RunError
from localrl.export.check.probes import ProbePrompt, Probes
from localrl.export.check.result import CheckResult, contrast
from localrl.export.ollama.modelfile import default_system, instructions, stop_words
from localrl.export.ollama.server import Ollama, OllamaError, private_ollama
from localrl.export.source import ExportSource
from localrl.models.gguf import GgufModel, added_bos
from localrl.records import Action, Message, Tool
from localrl.rollout.agents.endpoint import scored_agent

_NAME = "localrl-check"
_LIMITS = (
    " Ollama forgets the order of a call's arguments, and schema keys that it does not know. llama-server does not. "
    "A model that is trained with agent.ollama_form=true learns on the prompts that Ollama shows."
)
_REPLIES = 6
_LONGEST_REPLY = 128
_SURE = 0.75
"""Two runtimes round differently, but agree on a token that one of them is this sure of."""


def check_ollama(folder: Path, gguf: Path, source: ExportSource, probes: Probes, scratch: Path) -> CheckResult:
    result, chat, thinks = CheckResult(), source.chat, source.offers_thinking(probes)
    whole, prompts = (folder / "Modelfile").read_text(encoding="utf-8"), source.prompts(probes)
    text, system = instructions(whole), default_system(whole, source.system)
    sources = [(folder / name.strip()).resolve() for name in re.findall(r"^FROM (.*)$", text, re.MULTILINE)]
    if sources != [gguf.resolve()]:
        return CheckResult(problems=[f"Its FROM line does not name {gguf.name}, the file that was checked."])
    written = re.findall(r'^PARAMETER stop "(.*)"$', text, re.MULTILINE)
    if missing := [word for word in stop_words(chat) if word not in written]:
        result.problems.append(f"It lacks the stop token {missing[0]!r}.")
    if not shutil.which("ollama"):
        result.notes.append("Ollama is not installed here, so the Modelfile is unchecked.")
        return result
    prompts = [_under(system, prompt, chat) for prompt in prompts]
    prompts = [prompt for prompt in prompts if len(prompt.ids) < source.max_length]
    usual = [_under(system, prompt, chat) for prompt in _usual_prompts(chat, thinks)]
    replies = _sure_replies(gguf, chat, prompts)
    try:
        with private_ollama(scratch) as ollama:
            result.runtime = f"Ollama {ollama.version}"
            ollama.create(_NAME, folder / "Modelfile")
            compare_prompts(ollama, _NAME, [*prompts, *usual], added_bos(gguf), thinks, result)
            if result.ok:
                _compare_replies(ollama, replies, thinks, result)
            if source.plays and result.ok:
                limits = source.recipe.agent, source.max_length, source.temperature
                agent = scored_agent(f"{ollama.address}/v1", _NAME, None, *limits)
                result.play = source.play("ollama", agent, one_at_a_time=True)
    except OllamaError as error:
        result.problems.append(f"Ollama cannot run it: {error}")
    except RunError as error:
        result.runtime = None
        result.notes.append(f"The Modelfile is unchecked. {error}")
    return result


def _under(system: str, prompt: ProbePrompt, chat: ChatFormat) -> ProbePrompt:
    """As a client would ask that leaves the system message to the Modelfile."""
    default = {"role": "system", "content": system}
    asked = prompt.messages[1:] if prompt.messages[0] == default else prompt.messages
    if not system or asked[0]["role"] == "system":
        return prompt
    return replace(ProbePrompt.of(chat, [default, *asked], prompt.tools, prompt.thinking), messages=asked)


def _usual_prompts(chat: ChatFormat, thinks: bool) -> Iterator[ProbePrompt]:
    """With and without a system message and tools, whichever the run itself had."""
    talk = [{"role": "user", "content": "Hello."}, assistant_message("Hello!"), {"role": "user", "content": "And?"}]
    call = [assistant_message("", [Action("look", {"place": "shelf"})]), {"role": "tool", "content": "A mug."}]
    cases: list[tuple[list[Message], list[Tool]]] = [(talk, [])]
    cases += [(talk + call, [string_tool("look", "Look at a place.", "place")])] if chat.renders_tools else []
    for messages, tools in cases:
        for system in ([], [{"role": "system", "content": "Be brief."}]):
            for thinking in {False, thinks}:
                yield ProbePrompt.of(chat, system + messages, tools, thinking)


def compare_prompts(
    ollama: Ollama, name: str, prompts: list[ProbePrompt], bos: str, thinks: bool, result: CheckResult
) -> None:
    exact = []
    for prompt in prompts:
        text = bos + ollama.render(_request(name, prompt, thinks))
        if text == prompt.text:
            exact.append(prompt)
            continue
        if _with_plain_schemas(text, prompt.tools) != _with_plain_schemas(prompt.text, prompt.tools):
            limits = _LIMITS if prompt.tools else ""
            result.problems.append(f"Its prompt is not the training prompt. {contrast(prompt.text, text)}{limits}")
            return
        result.notes[:] = ["Its tool schemas differ from training's in whitespace or key order."]
    for first in exact[:1]:
        count = ollama.chat(_request(name, first, thinks))["prompt_eval_count"]
        if count != len(first.ids):
            result.problems.append(f"It makes {count} tokens of a prompt that had {len(first.ids)} in training.")


def _with_plain_schemas(text: str, tools: Sequence[Tool]) -> str:
    """Rewrites each JSON object that equals one of the tools in one fixed way."""
    result, position = "", 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            value, end = None, start + 1
        result += text[position:start] + (json.dumps(value, sort_keys=True) if value in tools else text[start:end])
        position = end
    return result + text[position:]


def _sure_replies(gguf: Path, chat: ChatFormat, prompts: Sequence[ProbePrompt]) -> list[tuple[ProbePrompt, Message]]:
    """llama.cpp's replies, where the file is sure of every token."""
    replies, chosen = [], [prompt for prompt in prompts if prompt.thinking == chat.thinking][:_REPLIES]
    length = max((len(prompt.ids) for prompt in chosen), default=0) + _LONGEST_REPLY
    with closing(GgufModel(gguf, length, repack=False)) as model:
        for prompt in chosen:
            ids = list(prompt.ids)
            for _ in range(_LONGEST_REPLY):
                chance, token = model.logits(ids, [len(ids) - 1])[0].softmax(dim=0).max(dim=0)
                if chance < _SURE:
                    break
                ids.append(int(token))
                if ids[-1] in chat.stop_ids:
                    replies.append((prompt, chat.parse(ids[len(prompt.ids) :], prompt.tools)))
                    break
    return replies


def _compare_replies(
    ollama: Ollama, replies: list[tuple[ProbePrompt, Message]], thinks: bool, result: CheckResult
) -> None:
    if not replies:
        result.notes.append("The model was sure of no whole reply, so Ollama's replies were not compared.")
    for prompt, expected in replies:
        answer = ollama.chat(_request(_NAME, prompt, thinks, _LONGEST_REPLY + 1))
        wanted, given = ((reply["content"].strip(), calls_in(reply)) for reply in (expected, answer["message"]))
        if given != wanted or answer["done_reason"] != "stop":
            result.problems.append(f"It answers {given} where llama.cpp answers {wanted}, and then stops.")
            return


def _request(name: str, prompt: ProbePrompt, thinks: bool, tokens: int = 1) -> dict[str, Any]:
    """A model that does not think must get that right with no help from the client."""
    messages = [{**message, "thinking": message.get("reasoning_content", "")} for message in prompt.messages]
    options = {"temperature": 0, "num_predict": tokens}
    request = {"model": name, "messages": messages, "tools": prompt.tools, "options": options}
    return request | ({"think": prompt.thinking} if thinks else {})
