"""Tools, in any API's form, as OpenAI's function schemas."""

import re
from typing import Any

from localrl.records import Tool
from localrl.rows.fields import Reading, key_of, listed
from localrl.rows.row import PADDED, unpacked, without_nulls

_PARAMETERS = ("parameters", "inputschema", "parametersjsonschema")
_TYPES = {
    "string": ("string", "str"),
    "integer": ("integer", "int"),
    "number": ("number", "float"),
    "boolean": ("boolean", "bool"),
    "array": ("array", "list", "tuple", "set"),
    "object": ("object", "dict"),
}
_TYPE_OF = {name: kind for kind, names in _TYPES.items() for name in names}


def schemas_of(tools: Any) -> list[Tool]:
    """Their fields keep their order, as a template shows them to the model."""
    schemas = []
    for raw in [tools] if isinstance(tools, dict) else tools if isinstance(tools, list) else [None]:
        if not isinstance(tool := unpacked(raw, "a tool"), dict):
            raise ValueError("'tools' is not a list of function schemas")
        function = tool.get("function", tool)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool has no function name (it has: {', '.join(tool):.200})")
        fields = {
            "parameters" if key_of(key) in _PARAMETERS else key: value
            for key, value in function.items()
            if key != "type"
        }
        if "parameters" in fields:
            fields["parameters"] = unpacked(fields["parameters"], f"the parameters of '{function['name']}'") or {}
        schemas.append({"type": "function", "function": fields})
    return schemas


def read_tools(tools: Any, reading: Reading) -> list[Tool]:
    """For data, where a schema may be padded, or written in Gemini's or Python's words."""
    functions = [one for raw in listed(unpacked(tools, "its 'tools'") or None) for one in _functions(raw, reading)]
    schemas = schemas_of(functions)
    if any(_has_null_property(tool["function"].get("parameters")) for tool in schemas):
        reading.is_padded, reading.notes[PADDED] = True, 1
        schemas = without_nulls(schemas)
    for function in (tool["function"] for tool in schemas):
        function.pop("cache_control", None)
        for name in function.keys() - {"name", "description", "parameters", "strict"}:
            reading.notes[f"tools whose field '{name:.40}' is unknown, and is kept in the schema"] += 1
        if not isinstance(parameters := function.get("parameters", {}), dict):
            raise ValueError(f"the parameters of '{function['name']}' are not a JSON schema")
        if parameters and (standard := _standard(_as_object(parameters))) != parameters:
            function["parameters"] = standard
            reading.notes["tools whose parameters were rewritten as JSON Schema"] += 1
    return schemas


def _functions(raw: Any, reading: Reading) -> list[Any]:
    if not isinstance(tool := unpacked(raw, "a tool"), dict) or "name" in tool:
        return [tool]
    fields = reading.open(tool, "tools")
    kind = fields.take("type")
    if fields.has("function", "function_declarations"):
        return listed(fields.take("function", "function_declarations"))
    if kind in (None, "function"):
        raise fields.lacks("a tool has no function name")
    reading.notes[f"tools of type {kind!r:.40}, which have no schema, left out"] += 1
    return []


def _has_null_property(schema: Any) -> bool:
    if not isinstance(schema, dict) or not isinstance(properties := schema.get("properties"), dict):
        return False
    return any(one is None or _has_null_property(one) for one in properties.values())


def _as_object(parameters: dict[str, Any]) -> dict[str, Any]:
    """xLAM lists the parameters alone, and marks the optional ones in their types."""
    is_flat = all(isinstance(one, dict) and isinstance(one.get("type"), str) for one in parameters.values())
    if not is_flat or "additionalProperties" in parameters:
        return parameters
    properties, required = {}, []
    for name, one in parameters.items():
        is_required = "optional" not in one["type"].lower() and "default" not in one
        properties[name] = dict(one)
        if properties[name].pop("required") if isinstance(one.get("required"), bool) else is_required:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _standard(schema: Any) -> Any:
    """With JSON Schema's names for types such as `STRING`, `dict` and `List[int], optional`."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if isinstance(written := schema.get("type"), str):
        words = [word for word in re.findall(r"\w+", written.lower()) if word != "optional"]
        if words and words[0] in _TYPE_OF:
            schema["type"] = _TYPE_OF[words[0]]
            if schema["type"] == "array" and words[1:] and words[1] in _TYPE_OF:
                schema.setdefault("items", {"type": words[1]})
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _standard(one) for name, one in properties.items()}
    return schema | ({"items": _standard(schema["items"])} if "items" in schema else {})
