"""A conversation and its tools as an Ollama build shows them to the model.

Ollama reads a request into types of its own before any template sees it, and those hold less than JSON can. The order
of arguments and of parameters is the one that `export/templates/parts.jinja` gives them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from localrl.chat.tool_calls import parameters_of
from localrl.records import Message, Tool

_PROPERTY_KEYS = ("anyOf", "type", "items", "description", "enum", "properties", "required")
_LARGEST_EXACT = 2**53


def shown_tools(tools: Sequence[Tool]) -> list[Tool]:
    return [{"type": "function", "function": _function(tool["function"])} for tool in tools]


def shown_messages(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Ollama also joins two replies in a row, and loses the second one's calls. That is not imitated."""
    shown: list[Message] = []
    for message in messages:
        if shown and message["role"] == shown[-1]["role"] and message["role"] in ("system", "user"):
            shown[-1] = shown[-1] | {"content": f"{shown[-1]['content']}\n\n{message['content']}"}
        elif "tool_calls" in message:
            shown.append(message | {"tool_calls": [_call(call, tools) for call in message["tool_calls"]]})
        else:
            shown.append(message)
    return shown


def dropped_keys(tools: Sequence[Tool]) -> list[str]:
    """The keys that say something in these schemas, and that the model would not see."""
    return sorted(set(_missing(list(tools), shown_tools(tools))))


def _function(function: dict[str, Any]) -> dict[str, Any]:
    given, parameters = function.get("parameters") or {}, dict[str, Any]()
    if given.get("type"):
        properties = _in_order(given.get("properties") or {}, given.get("required"))
        parameters = {"type": given["type"], "properties": {name: _property(one) for name, one in properties.items()}}
        parameters |= {} if given.get("required") is None else {"required": given["required"]}
        parameters |= {"$defs": _value(given["$defs"])} if given.get("$defs") else {}
    described = {"description": function["description"]} if function.get("description") else {}
    return {"name": function["name"], **described, "parameters": parameters}


def _property(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    shown: dict[str, Any] = {}
    for key, value in ((key, schema.get(key)) for key in _PROPERTY_KEYS):
        if value is None or (not value and key not in ("items", "properties")):
            continue
        if key == "anyOf" and isinstance(value, list):
            shown[key] = list(map(_property, value))
        elif key == "properties" and isinstance(value, dict):
            shown[key] = {name: _property(one) for name, one in value.items()}
        else:
            shown[key] = value[0] if key == "type" and isinstance(value, list) and len(value) == 1 else _value(value)
    return shown


def _call(call: dict[str, Any], tools: Sequence[Tool]) -> dict[str, Any]:
    function = call["function"]
    required = (parameters_of(function["name"], tools) or {}).get("required")
    return call | {"function": function | {"arguments": _in_order(_value(function["arguments"]), required)}}


def _in_order(mapping: dict[str, Any], required: Any) -> dict[str, Any]:
    first = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    return {name: mapping[name] for name in (*first, *sorted(mapping)) if name in mapping}


def _value(value: Any) -> Any:
    """As Go writes what it has read: with sorted keys, and with no point in a whole number."""
    if isinstance(value, dict):
        return {key: _value(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_value, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT else value


def _missing(given: Any, shown: Any) -> Iterator[str]:
    if isinstance(given, list) and isinstance(shown, list):
        for pair in zip(given, shown, strict=True):
            yield from _missing(*pair)
    elif isinstance(given, dict) and isinstance(shown, dict):
        for key, value in given.items():
            yield from _missing(value, shown[key]) if key in shown else [key] * (value not in (None, "", [], {}))
