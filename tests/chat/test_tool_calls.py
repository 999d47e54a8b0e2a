"""An argument that is written bare gets its type from the tool's whole schema."""

import pytest

from localrl.chat.tool_calls import calls_in, parse_tagged_xml
from localrl.data.transcripts import transcript_of
from localrl.rows.row import Row

NULL = {"type": "null"}
DEFINITIONS = {"Boat": {"properties": {"oars": {}}}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "number"}]}}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "integer"}, NULL]}, "3", 3),
        ({"anyOf": [{"type": "array", "items": {"type": "string"}}, NULL]}, '["Ann"]', ["Ann"]),
        ({"type": ["string", "null"]}, "1234", "1234"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"oneOf": [{"type": "string"}, {"type": "boolean"}]}, "True", True),
        ({"allOf": [{"$ref": "#/$defs/Boat"}]}, '{"oars": 2}', {"oars": 2}),
        ({"$ref": "#/$defs/Loop"}, "2", 2),
        ({"$ref": "#/$defs/Missing"}, "2", "2"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["2", 1]}, "2", "2"),
        ({"const": False}, "false", False),
        ({"type": "integer"}, "many", "many"),
        (True, "2", "2"),
    ],
    ids=str,
)
def test_in_a_models_reply_and_in_data(schema, text, value):
    parameters = {"type": "object", "properties": {"it": schema}, "$defs": DEFINITIONS}
    tools = [{"type": "function", "function": {"name": "book", "parameters": parameters}}]
    reply = f"<tool_call>\n<function=book>\n<parameter=it>\n{text}\n</parameter>\n</function>\n</tool_call>"
    in_data = transcript_of(Row("file", 1, {"tools": tools, "prompt": "Book it.", "completion": reply})).messages[1]
    for (call,) in (parse_tagged_xml(reply, tools)[1], calls_in(in_data)):
        assert repr(call.arguments["it"]) == repr(value)
