"""Writes one conversation in each of the formats that localrl reads.

A conversation is a system prompt and a list of turns. A turn is a question, its steps, and the last answer. A step is
a thought, some words, and calls, each of which is an id, a tool's name, arguments and a result.
"""

import json

PARAMETERS = {"type": "object", "properties": {"place": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTIONS = [{"name": name, "description": "Look.", "parameters": PARAMETERS} for name in ("tide", "wind")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def flattened(turns, user, reply, results):
    messages = []
    for question, steps, answer in turns:
        messages += user(question)
        for thought, words, calls in steps:
            messages += [*reply(thought, words, calls), *results(calls)]
        messages += reply("", answer, [])
    return messages


def openai(system, turns):
    def reply(thought, words, calls):
        written = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for id, name, arguments, _ in calls
        ]
        extras = {"reasoning_content": thought, "tool_calls": written}
        return [{"role": "assistant", "content": words} | {key: value for key, value in extras.items() if value}]

    def results(calls):
        return [{"role": "tool", "content": result, "tool_call_id": id} for id, _, _, result in calls]

    messages = flattened(turns, lambda text: [{"role": "user", "content": text}], reply, results)
    return [{"messages": [{"role": "system", "content": system}, *messages], "tools": TOOLS}]


def anthropic_messages(turns):
    def reply(thought, words, calls):
        blocks = [{"type": "thinking", "thinking": thought, "signature": "x"}] * bool(thought)
        blocks += [{"type": "text", "text": words}] * bool(words)
        blocks += [{"type": "tool_use", "id": id, "name": name, "input": arguments} for id, name, arguments, _ in calls]
        return [{"role": "assistant", "content": blocks}]

    def results(calls):
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": result}]}
            for id, _, _, result in reversed(calls)
        ]
        return [{"role": "user", "content": blocks}]

    return flattened(turns, lambda text: [{"role": "user", "content": text}], reply, results)


def anthropic(system, turns):
    tools = [{"name": one["name"], "description": "Look.", "input_schema": PARAMETERS} for one in FUNCTIONS]
    return [{"system": [{"type": "text", "text": system}], "tools": tools, "messages": anthropic_messages(turns)}]


def claude_code(system, turns):
    """A line for each block."""
    events = [{"type": "summary", "summary": "Tides"}]
    for number, message in enumerate([{"role": "system", "content": system}, *anthropic_messages(turns)]):
        content = message["content"]
        for part in [content] if isinstance(content, str) else [[block] for block in content]:
            links = {"uuid": f"u{len(events)}", "parentUuid": events[-1].get("uuid"), "sessionId": "s"}
            events.append(
                {"type": message["role"], **links, "message": message | {"id": f"m{number}", "content": part}}
            )
    return events


def response_items(turns):
    def said(role, kind, text):
        return [{"type": "message", "role": role, "content": [{"type": kind, "text": text}]}] * bool(text)

    def reply(thought, words, calls):
        items = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]}] * bool(thought)
        items += said("assistant", "output_text", words)
        return items + [
            {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
            for id, name, arguments, _ in calls
        ]

    def results(calls):
        return [{"type": "function_call_output", "call_id": id, "output": result} for id, _, _, result in calls]

    return flattened(turns, lambda text: said("user", "input_text", text), reply, results)


def responses(system, turns):
    first, *rest = response_items(turns)
    tools = [{"type": "function"} | function for function in FUNCTIONS]
    return [{"instructions": system, "tools": tools, "input": [first], "output": rest}]


def codex(system, turns):
    events = [{"type": "session_meta", "payload": {"id": "s", "base_instructions": {"text": system}}}]
    return events + [{"type": "response_item", "payload": item} for item in response_items(turns)]


def gemini(system, turns):
    def reply(thought, words, calls):
        parts = [{"text": thought, "thought": True}] * bool(thought) + [{"text": words}] * bool(words)
        parts += [{"functionCall": {"name": name, "args": arguments}} for _, name, arguments, _ in calls]
        return [{"role": "model", "parts": parts}]

    def results(calls):
        parts = [{"functionResponse": {"name": name, "response": result}} for _, name, _, result in calls]
        return [{"role": "user", "parts": parts}]

    contents = flattened(turns, lambda text: [{"role": "user", "parts": [{"text": text}]}], reply, results)
    tools = [{"functionDeclarations": FUNCTIONS}]
    return [{"systemInstruction": {"parts": [{"text": system}]}, "contents": contents, "tools": tools}]


def langchain(system, turns):
    def message(kind, content, **more):
        return [{"type": kind, "data": {"content": content, "type": kind} | more}]

    def reply(thought, words, calls):
        written = [{"name": name, "args": arguments, "id": id, "type": "tool_call"} for id, name, arguments, _ in calls]
        return message("ai", words, tool_calls=written, additional_kwargs={"reasoning_content": thought})

    def results(calls):
        return [one for id, name, _, result in calls for one in message("tool", result, tool_call_id=id, name=name)]

    messages = flattened(turns, lambda text: message("human", text), reply, results)
    return [{"messages": message("system", system) + messages, "tools": TOOLS}]


def swift(system, turns):
    def reply(thought, words, calls):
        text = f"<think>{thought}</think>{words}" if thought else words
        written = [json.dumps({"name": name, "arguments": arguments}) for _, name, arguments, _ in calls]
        return [{"role": "assistant", "content": text}] * bool(text) + [
            {"role": "tool_call", "content": call} for call in written
        ]

    def results(calls):
        return [{"role": "tool_response", "content": result} for *_, result in calls]

    messages = flattened(turns, lambda text: [{"role": "user", "content": text}], reply, results)
    return [{"system": system, "messages": messages, "tools": json.dumps(TOOLS)}]


def hermes(system, turns):
    def reply(thought, words, calls):
        lines = "\n".join(json.dumps({"name": name, "arguments": arguments}) for _, name, arguments, _ in calls)
        tagged = f"<tool_call>\n{lines}\n</tool_call>" * bool(calls)
        return [{"from": "gpt", "value": f"<think>{thought}</think>" * bool(thought) + words + tagged}]

    def results(calls):
        return [{"from": "tool", "value": "\n".join(f"<tool_response>{one[3]}</tool_response>" for one in calls)}]

    messages = flattened(turns, lambda text: [{"from": "human", "value": text}], reply, results)
    return [{"conversations": [{"from": "system", "value": system}, *messages], "tools": FUNCTIONS}]


def atif(system, turns):
    def reply(thought, words, calls):
        written = [{"tool_call_id": id, "function_name": name, "arguments": values} for id, name, values, _ in calls]
        results = [{"source_call_id": id, "content": result} for id, _, _, result in calls]
        step = {"source": "agent", "message": words, "reasoning_content": thought, "tool_calls": written}
        return [step | {"observation": {"results": results}}]

    steps = flattened(turns, lambda text: [{"source": "user", "message": text}], reply, lambda calls: [])
    steps = [{"source": "system", "message": system}, *steps]
    return [{"schema_version": "ATIF-v1.6", "agent": {"name": "a", "tool_definitions": TOOLS}, "steps": steps}]


def tau_bench(system, turns):
    return [{"task_id": 0, "trial": 0, "traj": openai(system, turns)[0]["messages"], "tools": TOOLS}]


def logged_completion(system, turns):
    *asked, answer = openai(system, turns)[0]["messages"]
    choice = {"index": 0, "message": answer, "finish_reason": "stop"}
    return [{"request": {"model": "m", "messages": asked, "tools": TOOLS}, "response": {"choices": [choice]}}]


WRITERS = [openai, anthropic, responses, gemini, langchain, swift, hermes, atif, tau_bench, logged_completion]
WRITERS += [claude_code, codex]
