"""The ways in which model families write a tool call."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote

from localrl.records import Action, Message, Tool

Parser = Callable[[str, Sequence[Tool]], tuple[str, list[Action]]]
"""Splits a reply into its text and its calls. A reply with a malformed call is all text."""

CALL_OPENINGS = ("<tool_call>", "[TOOL_CALLS]", "<|tool_call>")
"""The tags that begin a call, in any family."""
_BLOCK = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_JSON_TYPES |= {type(None): "null"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "nullable": "null"}


def parse_tagged_json(text: str, tools: Sequence[Tool]) -> tuple[str, list[Action]]:
    """Qwen3 and Hermes: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""
    return _parse_blocks(text, _json_call)


def parse_tagged_xml(text: str, tools: Sequence[Tool]) -> tuple[str, list[Action]]:
    """Qwen3.5: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""
    return _parse_blocks(text, lambda body: _xml_call(body, tools))


def parse_bare_json(text: str, tools: Sequence[Tool]) -> tuple[str, list[Action]]:
    """Llama 3.1: the whole reply is `{"name": ..., "parameters": ...}`."""
    call = _json_call(text.strip().removeprefix("<|python_tag|>"))
    return ("", [call]) if call else (text, [])


PARSERS: tuple[Parser, ...] = (parse_tagged_json, parse_tagged_xml, parse_bare_json)


def assistant_message(content: str, calls: Sequence[Action] = (), reasoning: str = "") -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls
        ]
    return message


def calls_in(message: Message) -> list[Action]:
    return [Action(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]


def string_tool(name: str, description: str, parameter: str, required: bool = True) -> Tool:
    """The schema of a tool that takes one string."""
    parameters = {
        "type": "object",
        "properties": {parameter: {"type": "string"}},
        "required": [parameter] if required else [],
    }
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def parameters_of(name: str, tools: Sequence[Tool]) -> dict[str, Any] | None:
    """The JSON schema of a tool's arguments, or None if there is no such tool."""
    functions = (tool["function"] for tool in tools)
    return next((function.get("parameters", {}) for function in functions if function["name"] == name), None)


def decode_arguments(value: Any) -> dict[str, Any] | None:
    """Arguments as a mapping, whether they came as one or as JSON text. None if they are neither."""
    for _ in range(2):  # Some writers encode them twice.
        if isinstance(value, str):
            value = _json_or(value, None) if value.strip() else {}
    return value if isinstance(value, dict) else None


def _parse_blocks(text: str, read: Callable[[str], Action | None]) -> tuple[str, list[Action]]:
    found = [read(body) for body in _BLOCK.findall(text)]
    calls = [call for call in found if call]
    if not calls or len(calls) < len(found):
        return text, []
    return _BLOCK.sub("", text).strip(), calls


def _json_call(text: str) -> Action | None:
    call = _json_or(text, None)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = decode_arguments(call.get("arguments", call.get("parameters", {})))
    return None if arguments is None else Action(call["name"], arguments)


def _xml_call(body: str, tools: Sequence[Tool]) -> Action | None:
    match = _FUNCTION.fullmatch(body)
    if not match:
        return None
    # Values are written bare, so only the schema tells the string "7" from the number.
    root = parameters_of(match[1], tools)
    return Action(match[1], {key: _typed(text, _schemas(key, root)) for key, text in _PARAMETER.findall(match[2])})


def _typed(text: str, schemas: list[dict[str, Any]]) -> Any:
    """The text stays a string if it may be one, unless it spells a value of another type that is allowed."""
    options = [one for schema in schemas for one in _listed(schema.get("enum"))]
    options += [schema["const"] for schema in schemas if "const" in schema]
    types = {str(kind).lower() for schema in schemas for kind in _listed(schema.get("type"))}
    types |= {kind for key, kind in _IMPLIED_TYPES.items() if any(schema.get(key) for schema in schemas)}
    types |= {_JSON_TYPES[type(option)] for option in options if type(option) in _JSON_TYPES}
    types |= {"integer"} if "number" in types else set()
    value = _PYTHON_WORDS.get(text.strip(), _json_or(text, text))
    may_be_text = bool(types & {"string", "str"}) or types <= {"null"}
    is_other_type = not isinstance(value, str) and _JSON_TYPES[type(value)] in types
    return text if text in options or (may_be_text and not is_other_type) else value


def _schemas(key: str, root: Any) -> list[dict[str, Any]]:
    """Every schema that speaks of one argument."""
    objects = _expanded([root], root)
    declared = [one["properties"].get(key) for one in objects if isinstance(one.get("properties"), dict)]
    return _expanded(declared, root) or _expanded([one.get("additionalProperties") for one in objects], root)


def _expanded(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """These, and all that they combine or refer to. Only references within the tool's own schema are followed."""
    found: dict[int, dict[str, Any]] = {}
    while schemas:
        if isinstance(schema := schemas.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            schemas += [inner for key in ("anyOf", "oneOf", "allOf") for inner in _listed(schema.get(key))]
            if (reference := str(schema.get("$ref"))).startswith("#"):
                target = root
                for step in unquote(reference).split("/")[1:]:
                    target = (
                        target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
                    )
                schemas.append(target)
    return list(found.values())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _json_or(text: str, fallback: Any) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # An escaped lone surrogate could not be tokenized later.
    except (ValueError, RecursionError):
        return fallback
    return value
