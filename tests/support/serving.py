"""`localrl serve` on a free loopback port, and scripted endpoints to put behind it."""

import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import openai

from localrl.chat.tool_calls import string_tool
from localrl.commands import serve as serving
from localrl.runtime.targets import resolve_target
from localrl.serve.app import address_of, bind, build_app, server_for
from tests.support.servers import mock_server

BASH = string_tool("bash", "Run a command.", "command")


def said(content="", *calls, reasoning="", finish=None):
    """A scripted reply. Each call is a name and its arguments."""
    wire = [
        {"id": "same", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in calls
    ]
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": wire}
    return {"message": message, "finish_reason": finish or ("tool_calls" if calls else "stop")}


def events(choice):
    """Text comes three characters at a time, and a call's arguments in two halves."""
    message, deltas = choice["message"], []
    for name in ("reasoning_content", "content"):
        deltas += [{name: message[name][start : start + 3]} for start in range(0, len(message[name]), 3)]
    for index, call in enumerate(message["tool_calls"]):
        name, arguments = call["function"].values()
        deltas.append({"tool_calls": [{"index": index, "function": {"name": name, "arguments": arguments[:4]}}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": arguments[4:]}}]})
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": choice["finish_reason"]}]
    return [f"data: {json.dumps({'choices': [one]}, ensure_ascii=False)}\n\n".encode() for one in choices]


@contextmanager
def scripted(script):
    """`script(request)` gives what `said` does, a generator of bytes to stream, or a status and a body."""
    requests = []

    def answer(path, body):
        if path.endswith("/models"):
            return 200, {"data": [{"id": "scripted"}]}
        request = json.loads(body)
        if request["messages"][-1]["content"] == "Say OK.":
            return 200, {"choices": [said("OK")]}
        requests.append(request)
        result = script(request)
        if not isinstance(result, dict):
            return result if isinstance(result, tuple) else (200, result)
        usage = {"prompt_tokens": 10, "completion_tokens": 2}
        return 200, iter(events(result)) if request.get("stream") else {"choices": [result], "usage": usage}

    with mock_server(answer) as address:
        yield f"{address}/v1", requests


def in_turn(*replies):
    left = iter(replies)
    return lambda request: next(left)


def obedient(request):
    """Makes the call that the user spells out, and repeats its answer."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        return said(last["content"])
    name, _, text = last["content"].partition(" ")
    return said("", (name, {{"commit": "subgoal", "note": "insight"}.get(name, "query"): text}))


@dataclass
class Running:
    address: str
    client: openai.OpenAI
    service: object = None
    requests: list = None

    def ask(self, messages, stream=False, conversation=None, model="any", **fields):
        """Through the official client, which also puts a stream together."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        fields |= {"extra_headers": {"X-Conversation-Id": conversation}} if conversation else {}
        if not stream:
            return self.client.chat.completions.create(model=model, messages=messages, **fields)
        from openai.lib.streaming.chat import ChatCompletionStreamState

        state = ChatCompletionStreamState()
        for chunk in self.client.chat.completions.create(model=model, messages=messages, stream=True, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot


def going_on(messages, completion, *answers):
    """The history with a reply and what answers it, as a client that keeps only the standard fields would send it."""
    message = completion.choices[0].message
    calls = [
        {"id": call.id, "type": "function", "function": call.function.model_dump(include={"name", "arguments"})}
        for call in message.tool_calls or ()
    ]
    reply = {"role": "assistant", "content": message.content} | ({"tool_calls": calls} if calls else {})
    results = [{"role": "tool", "tool_call_id": c["id"], "content": a} for c, a in zip(calls, answers, strict=False)]
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return [*messages, reply, *results, *({"role": "user", "content": text} for text in answers[len(calls) :])]


def _client(address, key=None):
    return openai.OpenAI(base_url=address, api_key=key or "none", max_retries=0)


@contextmanager
def served(target, *overrides, recipe=None, workspace=None, log=None, key=None):
    with (
        bind("127.0.0.1", 0, False) as listener,
        serving.opened(resolve_target(str(target)), overrides, recipe, workspace, log, key) as service,
    ):
        server, address = server_for(build_app(service, key)), address_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with _client(address, key) as client:
                yield Running(address, client, service)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def served_script(script, *overrides, **options):
    with scripted(script) as (upstream, requests), served(upstream, *overrides, **options) as running:
        running.requests = requests
        yield running


@contextmanager
def serve_process(*arguments):
    command = [sys.executable, "-m", "localrl.cli", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while not (found := re.match(r"Serving .* at (\S+)", lines[-1] if lines else "")):
                lines.append(process.stderr.readline())
                assert lines[-1], "".join(lines)
            with _client(found[1]) as client:
                yield process, Running(found[1], client)
        finally:
            process.kill()


def log_lines(folder):
    return [json.loads(line) for path in sorted(folder.iterdir()) for line in path.read_text().splitlines()]
