"""Agents as users write them, and runtimes that play them."""

import json
from contextlib import contextmanager

from localrl.chat.tool_calls import assistant_message
from localrl.harness.experience import Experience
from localrl.recipe.loading import resolve
from localrl.records import Action
from localrl.rollout.requests import Completion
from localrl.runtime.loading import Runtime

PLAIN = """
import json, os, subprocess, sys, time, urllib.error, urllib.request

SEARCH = {"type": "function", "function": {"name": "search", "parameters": {"type": "object", "properties": {}}}}


def post(base_url, api_key, body, route="/chat/completions", timeout=None):
    headers = {"Authorization": "Bearer " + api_key}
    request = urllib.request.Request(base_url + route, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=timeout) as response:
        return json.load(response)["choices"][0]["message"]


def ask(base_url, api_key, text, **fields):
    return post(base_url, api_key, {"messages": [{"role": "user", "content": text}], **fields})["content"]
"""
"""The start of an agent's file. It uses the standard library alone, so it starts at once."""


def function(*lines):
    return PLAIN + "def rollout(task, base_url, api_key, model):\n" + "".join(f"    {line}\n" for line in lines)


def write_agent(folder, source, rows, **env):
    """Returns the recipe's `env` section."""
    (folder / "mine.py").write_text(source)
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    own = {} if "command" in env else {"file": str(folder / "mine.py")}
    return {"name": "agent", "tasks": str(folder / "tasks.jsonl"), "held_out": 0} | own | env


@contextmanager
def agent_runtime(folder, source, rows=({"question": "Why?"},), **env):
    raw = {"model": {"name": "a/b"}, "env": write_agent(folder, source, rows, **env), "grpo": {}}
    with Runtime(resolve(raw)) as runtime:
        yield runtime


def play_all(runtime, model):
    """In the order of the rows' `n`, if they have one."""
    tasks = sorted(runtime.env.tasks("train"), key=lambda task: task.row.get("n", 0))
    return runtime.engine.play([(task, 0) for task in tasks], model, Experience())


def calls(*pairs):
    return Completion(assistant_message("", [Action(name, arguments) for name, arguments in pairs]))
