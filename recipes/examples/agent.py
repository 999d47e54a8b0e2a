"""A support agent with one costly tool. It knows nothing of localrl, and runs against any OpenAI-compatible server."""

import json
import sys
import zlib

from openai import OpenAI

SEARCH = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Look up an item's price.",
        "parameters": {
            "type": "object",
            "properties": {"item": {"type": "integer"}},
            "required": ["item"],
            "additionalProperties": False,
        },
    },
}
SYSTEM = {"role": "system", "content": "Answer with the price alone."}


def search(item):
    return {"price": 10 + zlib.crc32(str(item).encode()) % 90}


def rollout(task, base_url, api_key, model):
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = list(task["messages"])
    for _ in range(3):
        reply = client.chat.completions.create(model=model, messages=messages, tools=[SEARCH], temperature=0)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = search(json.loads(call.function.arguments).get("item"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    return ""


if __name__ == "__main__":
    base_url, model, question = sys.argv[1:]
    print(rollout({"messages": [SYSTEM, {"role": "user", "content": question}]}, base_url, "none", model))
