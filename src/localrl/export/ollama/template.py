"""Ollama's Go template for a model.

The shape of its turns comes from its family's file in export/templates. All that precedes the first user's words, such
as a default system message and the instructions for tools, is read from the model's own chat template.
"""

import json
import re
from itertools import product
from typing import Any

from jinja2 import Environment, FileSystemLoader

from localrl.chat.format import ChatFormat, RenderError
from localrl.chat.tool_calls import assistant_message, string_tool
from localrl.errors import InputError
from localrl.recipe import yaml_io
from localrl.recipe.lookup import bundled_folder
from localrl.records import Action, Message, Tool

_FOLDER = bundled_folder("export") / "templates"
_SYSTEM: Message = {"role": "system", "content": "probe-system"}
_USER: Message = {"role": "user", "content": "probe-user"}
_CHATML = {"start": "<|im_start|>", "after_role": "\n", "end": "<|im_end|>\n", "assistant": "assistant"}
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_DATE = re.compile(rf"\b\d\d (?:{'|'.join(_MONTHS)}) \d{{4}}\b")
_TOOLS = [string_tool("f", "First.", "x"), string_tool("g", "Second.", "x")]


def find_family(chat: ChatFormat) -> tuple[str, dict[str, Any]]:
    turns = _after_user(chat, [assistant_message(" answer "), {"role": "user", "content": " more "}], [])
    call = [assistant_message("", [Action("f", {"x": "y"})]), {"role": "tool", "content": "result"}]
    families = yaml_io.parse((_FOLDER / "families.yaml").read_text(encoding="utf-8"), "families.yaml")
    for name, family in families.items():
        if turns == family["turns"] and (not chat.renders_tools or _after_user(chat, call, _TOOLS) == family["tools"]):
            return name, family
    raise _unknown(chat)


def go_template(chat: ChatFormat, thinks: bool, bos: str, default_system: str = "") -> str:
    """`bos` is the token that Ollama adds itself, and that the template must leave out."""
    cases = product((True, False) if chat.renders_tools else (False,), (True, False))
    indent = chat.renders_tools and _schema(_TOOLS[0], True) in chat.render([_USER], _TOOLS, False)
    openings = {(system, tools): _opening(chat, system, tools, indent, bos) for tools, system in cases}
    whitespace: dict[int, str] = {}  # What Python strips, by its length in bytes.
    for character in filter(str.isspace, map(chr, range(0x3001))):
        size = len(character.encode())
        whitespace[size] = f"{whitespace.get(size, '')} {json.dumps(character)}".strip()
    jinja = Environment("[%", "%]", "[[", "]]", "[#", "#]", loader=FileSystemLoader(_FOLDER))
    jinja.trim_blocks = jinja.lstrip_blocks = True
    jinja.filters["go"] = go_string
    name, family = find_family(chat)
    template = jinja.get_template(f"{family.get('template', name)}.jinja")
    values = {"openings": openings, "tools": chat.renders_tools, "thinks": thinks, "indent": indent}
    values |= {"marks": _CHATML | family.get("marks", {}), "months": _MONTHS}
    return template.render(values, whitespace=whitespace, default_system=default_system).strip()


def _opening(chat: ChatFormat, system: bool, tools: bool, indent: bool, bos: str) -> list[tuple[str, str]]:
    """Pieces of text, and the places of the system's message and of the tools, with what stands between two tools."""
    whole = chat.render([_SYSTEM, _USER] if system else [_USER], _TOOLS if tools else (), False, prompt=True)
    first, second = (re.escape(_schema(tool, indent)) for tool in _TOOLS)
    text, pieces = whole.partition(_USER["content"])[0].removeprefix(bos), []
    while found := re.search(f"{_SYSTEM['content']}|{first}(.*?){second}", text, re.DOTALL):
        pieces += [("text", text[: found.start()]), ("system", "") if found[1] is None else ("tools", found[1])]
        text = text[found.end() :]
    if len(pieces) != 2 * (system + tools):
        raise _unknown(chat)
    pieces.append(("text", text))
    return _with_date(pieces) if "strftime_now" in chat.tokenizer.get_chat_template() else pieces


def _with_date(pieces: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Llama 3.2 is told the day's date, which Ollama must write anew each day."""
    dated = []
    for kind, text in pieces:
        first, *others = _DATE.split(text) if kind == "text" else [text]
        dated += [(kind, first), *(piece for other in others for piece in (("date", ""), ("text", other)))]
    return dated


def _schema(tool: Tool, indent: bool) -> str:
    return json.dumps(tool, indent=4 if indent else None)


def _after_user(chat: ChatFormat, messages: list[Message], tools: list[Tool]) -> str:
    try:
        return chat.render([_USER, *messages], tools, False, prompt=True).partition(_USER["content"])[2]
    except RenderError:
        return ""


def go_string(text: str) -> str:
    """With no quote inside, so that no text can end the Modelfile's template."""
    return '"' + "".join(r"\x22" if character == '"' else _go_character(character) for character in text) + '"'


def _go_character(character: str) -> str:
    is_plain = character.isprintable() or character < " "
    return json.dumps(character, ensure_ascii=False)[1:-1] if is_plain else f"\\U{ord(character):08x}"


def _unknown(chat: ChatFormat) -> InputError:
    return InputError(
        f"The chat template of {chat.tokenizer.name_or_path} is not that of ChatML, Qwen3, Qwen3.5, Llama 3.1, "
        "Gemma 3 or Phi, and localrl does not guess one for Ollama. Leave ollama out of the builds: the GGUF file "
        "carries the template, which llama-server uses. "
        "Or copy export/ollama.yaml and name a Go template of your own in it."
    )
