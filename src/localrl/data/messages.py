"""One message, in any of the forms that people have, as messages in OpenAI's."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from localrl.chat.tool_calls import parameters_of
from localrl.data import hermes
from localrl.data.tools import read_tools
from localrl.records import Action, Message
from localrl.rows.columns import CONTENTS, CONVERSATIONS, QUESTIONS, REPLIES, ROLES, as_text
from localrl.rows.feedback import may_be_learned
from localrl.rows.fields import Fields, Reading, key_of, listed
from localrl.rows.row import PADDED, unpacked, without_nulls


def _by_alias(aliases: dict[str, tuple[str, ...]]) -> dict[str, str]:
    return {key_of(alias): name for name, some in aliases.items() for alias in (name, *some)}


_ROLE_OF = _by_alias(
    {
        "system": ("developer", "system_message"),
        "user": ("human", "customer", "human_message"),
        "assistant": ("gpt", "ai", "model", "bot", "agent", "chatgpt", "ai_message", "ai_message_chunk"),
        "tool": ("function", "ipython", "tool_response", "function_response", "tool_result", "tool_message"),
        "call": ("function_call", "tool_call"),
        "observation": (),
    }
)
_KIND_OF = _by_alias(
    {
        "text": ("input_text", "output_text", "refusal"),
        "thought": ("reasoning", "thinking", "redacted_thinking"),
        "call": ("tool_call", "tool_use", "function_call", "custom_tool_call"),
        "result": ("tool_result", "function_response", "function_call_output", "custom_tool_call_output"),
        "media": ("image", "image_url", "input_image"),
    }
)
"""Of a block of content, or of an item of the Responses API."""
_IN_RESULTS = ("text", "result", "media")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details")
_CALLS = ("tool_calls", "function_call")
_CALL_IDS = ("call_id", "tool_call_id", "tool_call_ids", "tool_use_id")
_TOOL_NAMES = ("name", "function_name", "tool_name")
_ARGUMENTS = ("arguments", "parameters", "input", "args", "kwargs", "params")
_RESULTS = ("content", "tool_result", "output", "result", "response", "value", "text")
MEDIA = ("images", "image", "audio", "audios", "videos")


@dataclass
class Parts:
    """What a message holds."""

    role: str
    """Empty for a system prompt that held nothing but tools."""
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[tuple[str | None, Action]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    learned: bool = True

    @property
    def text(self) -> str:
        """Each block starts a line, as in a request to `localrl serve`."""
        return "\n".join(filter(None, self.texts))

    def extend(self, more: "Parts") -> None:
        self.texts += more.texts
        self.thoughts += more.thoughts
        self.calls += more.calls
        self.learned &= more.learned

    def messages(self) -> list[Message]:
        if not self.role or (self.results and not self.text.strip() and not self.calls):
            return self.results
        if self.results and self.role == "assistant":
            raise ValueError("it holds both a reply and a tool's result. Give each a message of its own")
        message: Message = {"role": self.role, "content": self.text}
        if thought := "\n\n".join(filter(None, self.thoughts)):
            message["reasoning_content"] = thought
        for id, call in self.calls:
            function = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append(
                ({"id": id} if id else {}) | {"type": "function", "function": function}
            )
        return [*self.results, message | ({} if self.learned or self.role != "assistant" else {"weight": 0})]


def is_message(value: Any) -> bool:
    """As against a row that holds a conversation, or an object that is an answer."""
    if not isinstance(value, dict):
        return False
    fields = Fields(value, "")
    if fields.has(*CONVERSATIONS) or (fields.has(*QUESTIONS) and fields.has(*REPLIES)):
        return False
    kind = _word(fields.peek("type"))
    is_item = _KIND_OF.get(kind) in ("thought", "call", "result") and fields.has("call_id", "summary")
    is_item |= kind == "message" and isinstance(fields.peek("content"), list)
    return (
        fields.has(*ROLES) or is_item or kind == "constructor" or (kind in _ROLE_OF and fields.has("content", "data"))
    )


def read_messages(raws: Iterable[Any], reading: Reading) -> list[Parts]:
    messages = []
    for number, raw in enumerate(raws, 1):
        try:
            messages.append(read_message(raw, reading))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return messages


def read_message(raw: Any, reading: Reading) -> Parts:
    """Raises ValueError, with the cause, for anything that would otherwise be misread."""
    fields = reading.open(raw, "messages")
    if not (role := _take_role(fields)):
        _add_block(item := Parts("assistant"), fields, reading)
        return replace(item, role="tool") if item.results else item
    if role != "assistant" and isinstance(raw, dict) and raw.get("tool_calls", ()) is None:
        reading.is_padded = True
    if fields.peek(*MEDIA):
        raise ValueError(f"it has {fields.first(*MEDIA)}, and only text can be learned")
    parts = Parts("assistant" if role == "call" else role)
    if role == "tool":
        _add_result(parts, fields, reading)
    elif role == "call":
        _add_calls_in_text(parts, fields, reading)
    else:
        _add_content(parts, fields, reading)
    parts.learned &= may_be_learned(fields, reading.notes, parts.role == "assistant")
    if parts.role != "assistant" and (parts.calls or any(parts.thoughts)):
        raise ValueError(f"a {role} message cannot hold tool calls or reasoning")
    _read_tags(parts, reading)
    return parts


def read_call(raw: Any, reading: Reading, was_text: bool = False) -> tuple[str | None, Action]:
    fields = reading.open(unpacked(raw, "a tool call"), "tool calls")
    fields.unwrap("tool_call", "tool_use", "function_call")
    fields.unwrap("function")
    is_free_text = fields.take("type") == "custom_tool_call"
    name, id = fields.take(*_TOOL_NAMES), fields.take(*_CALL_IDS, "id")
    if not isinstance(name, str) or not name.strip():
        raise fields.lacks("a tool call has no function name")
    arguments = fields.take(*_ARGUMENTS)
    if arguments is None and fields.unread():
        raise fields.lacks(f"its call to '{name}' has no 'arguments'")
    if isinstance(arguments, dict) and not was_text and not isinstance(raw, str):
        arguments = _unpadded(name, arguments, reading)
    arguments = {"input": arguments} if is_free_text else arguments
    for _ in range(2):  # Some writers encode them twice.
        arguments = unpacked(arguments, f"the arguments of its call to '{name}'")
    if not isinstance(arguments, dict | None):
        raise ValueError(f"the arguments of its call to '{name}' are not a JSON object")
    return str(id) if id else None, Action(name, arguments or {})


def _take_role(fields: Fields) -> str:
    """Nothing, for an item of the Responses API that is no message."""
    if not fields.has(*ROLES) and fields.has("data", "kwargs", "additional_kwargs", "response_metadata"):
        _unwrap_langchain(fields)
    if fields.has(*ROLES):
        name = fields.take(*ROLES)
        if _word(fields.peek("type")) in ("message", _word(name)):
            fields.drop("type")
    elif _word(fields.peek("type")) in _KIND_OF or _word(fields.peek("type")).endswith("call"):
        return ""
    elif fields.unread() == ["parts"]:  # Gemini's default.
        return "user"
    elif (name := fields.take("type", "source")) in (None, "message"):
        raise fields.lacks("it has no 'role'")
    if _word(name) not in _ROLE_OF:
        raise ValueError(f"its role is {name!r:.40}, and not system, user, assistant, tool or another name for one")
    return _ROLE_OF[_word(name)]


def _unwrap_langchain(fields: Fields) -> None:
    path = listed(fields.peek("id")) if fields.peek("type") == "constructor" else []
    fields.unwrap("data", "kwargs")
    if path and fields.peek("type") == "constructor":  # The path ends with the message's class.
        fields.add({"type": path[-1]})
    if isinstance(extra := fields.peek("additional_kwargs"), dict):
        fields.drop("additional_kwargs")  # It repeats the calls, in the provider's form.
        fields.add({key: value for key, value in extra.items() if key not in _CALLS or not fields.peek(*_CALLS)})
    if isinstance(about := fields.take("response_metadata"), dict):
        fields.add({key: about.get(key) for key in ("finish_reason", "stop_reason")})
    fields.drop("lc", "example")


def _add_content(parts: Parts, fields: Fields, reading: Reading) -> None:
    content = fields.take(*CONTENTS, "system_prompt", "refusal")
    calls = listed(unpacked(fields.take(*_CALLS), "its tool_calls") or None)
    if content is None and not calls and not fields.has(*_THOUGHTS):
        raise fields.lacks("it has no 'content'")
    if parts.role == "observation" and not _is_blocks(content):
        content = as_text("" if content is None else content)
    for block in listed(content):
        _add_block(parts, block, reading)
    in_blocks = list(parts.calls)  # LangChain lists these again.
    for raw in calls:
        if isinstance(raw, dict):
            parts.learned &= may_be_learned(raw := reading.open(raw, "tool calls"), reading.notes)
        if (call := read_call(raw, reading)) not in in_blocks:
            parts.calls.append(call)
    if fields.has(*_THOUGHTS):
        thought = _thought(fields.take(*_THOUGHTS), reading)
        parts.thoughts += [thought] * (thought not in parts.thoughts)
        fields.drop(*(name for name in fields.present(*_THOUGHTS) if fields.peek(name) == thought))


def _add_block(parts: Parts, block: Any, reading: Reading) -> None:
    if isinstance(block, str | int | float):
        parts.texts.append(str(block))
        return
    fields = reading.open(block, "blocks of content")
    # Gemini's blocks have no type, and are named by their one field.
    written = fields.peek("type") or fields.first("function_call", "function_response") or "text"
    kind = _KIND_OF.get(_word(written))
    if isinstance(fields.peek("thought"), bool) and fields.take("thought") and kind == "text":
        kind = "thought"
    if kind != "result":
        parts.learned &= may_be_learned(fields, reading.notes, parts.role == "assistant")
    if kind == "call":
        stored = fields.take("value")
        parts.calls.append(read_call(fields if stored is None else stored, reading))
    fields.drop("type")
    if kind == "result":
        fields.unwrap("function_response")
        _add_result(parts, fields, reading)
        may_be_learned(fields, reading.notes, is_reply=False)
    elif kind == "thought":
        parts.thoughts.append(_thought(fields, reading))
    elif kind == "text" and isinstance(text := fields.peek("text", "value", "refusal", "content"), str):
        fields.take("text", "value", "refusal", "content")
        parts.texts.append(text)
    elif kind != "call":
        raise fields.lacks(f"it has a block of type {written!r:.40} with no text, and only text can be learned")


def _add_result(parts: Parts, fields: Fields, reading: Reading) -> None:
    """From a tool's message, or from a block. A message may hold such blocks in turn."""
    ids, name = listed(fields.take(*_CALL_IDS, *["id"] * fields.has("response"))), fields.take(*_TOOL_NAMES)
    if fields.take("is_error") in (True, "true", "True", "TRUE") or fields.peek("status") == "error":
        reading.notes["tool results whose 'is_error' or 'status' marks an error, kept as their text alone"] += 1
    has_blocks = fields.has("parts") or (fields.noun != "messages" and _all_have_text(fields.peek("content")))
    content = fields.take(*_RESULTS, *CONTENTS)
    if content is None and (fields.noun == "messages" or fields.unread()):
        raise fields.lacks("it has no 'content'" if fields.noun == "messages" else "a tool's result has no 'content'")
    inner = Parts("tool")
    if has_blocks or _is_blocks(content):
        for block in listed(content):
            _add_block(inner, block, reading)
    elif content is not None:
        inner.texts = [as_text(content)]
    if inner.calls or any(inner.thoughts):
        raise ValueError("a tool's result cannot hold tool calls or reasoning")
    texts = hermes.split_results(inner.text) or [inner.text] * bool(inner.text or not inner.results)
    results = [*inner.results, *({"role": "tool", "content": text} for text in texts)]
    known = ({"tool_call_id": str(ids[0])} if ids and ids[0] else {}) | ({"name": str(name)} if name else {})
    parts.results += [known | results[0]] if len(results) == 1 else results


def _read_tags(parts: Parts, reading: Reading) -> None:
    text = parts.text
    if parts.role == "assistant":
        thought, text = hermes.split_thought(text)
        text, calls = (text, []) if parts.calls else hermes.split_calls(text, reading.tools)
        parts.thoughts += [thought] if thought not in parts.thoughts else []
        parts.texts, parts.calls = [text], parts.calls + [read_call(call, reading, was_text=True) for call in calls]
        reading.has_tagged_calls |= bool(calls)
    elif parts.role == "system" and "<tools>" in text:
        text, tagged = hermes.split_tools(text)
        note = "system prompts whose <tools> were read as schemas, less the sentences on the tags"
        reading.notes[note] += bool(tagged)
        parts.texts, reading.tools = [text], reading.tools or read_tools(tagged, reading)
        parts.role = parts.role if text else ""
    elif parts.role != "system" and (results := hermes.split_results(text)):
        parts.texts = []
        parts.results += [{"role": "tool", "content": result} for result in results]


def _add_calls_in_text(parts: Parts, fields: Fields, reading: Reading) -> None:
    if was_text := isinstance(content := fields.take(*CONTENTS), str):
        thought, content = hermes.split_thought(content)
        text, tagged = hermes.split_calls(content, reading.tools)
        parts.thoughts, parts.texts = [thought], [text] if tagged else []
        content = tagged or hermes.objects_in(content, "its call")
    if not content:
        raise fields.lacks("it holds no call")
    parts.calls = [read_call(call, reading, was_text) for call in listed(content)]


def _thought(value: Any, reading: Reading) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n\n".join(filter(None, (_thought(block, reading) for block in value)))
    if isinstance(value, dict | Fields):
        fields = reading.open(value, "blocks of reasoning")
        fields.drop("type", "format", "encrypted_content", "data")
        if inner := fields.take("thinking", "text", "value", "reasoning", "content", "summary"):
            return _thought(inner, reading)
    reading.notes["reasoning that is encrypted or not text, left out"] += 1
    return ""


def _unpadded(name: str, arguments: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """A null is an argument, unless the row is padded or the tool has no such parameter."""
    if reading.is_padded or None in arguments.values():
        schema = parameters_of(name, reading.tools) or {}
        declared = schema["properties"] if isinstance(schema.get("properties"), dict) else arguments
        meant = listed(schema.get("required")) if reading.is_padded else declared
        kept = {key: value for key, value in arguments.items() if value is not None or key in meant}
        kept = {key: without_nulls(value) for key, value in kept.items()} if reading.is_padded else kept
        if kept != arguments:
            reading.notes[PADDED] = 1
        return kept
    return arguments


def _is_blocks(content: Any) -> bool:
    """A tool's result may be a list of its own objects, which have a `type` of their own."""
    return (
        bool(content)
        and isinstance(content, list)
        and all(isinstance(b, dict) and _KIND_OF.get(_word(b.get("type"))) in _IN_RESULTS for b in content)
    )


def _all_have_text(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(block, dict) and "text" in block for block in content)


def _word(value: Any) -> str:
    return key_of(value[:40]) if isinstance(value, str) else ""
