"""Plain functions and MCP servers as tools, several calls in one reply, and read-only tools."""

import json
import socket
import sys
from contextlib import closing
from importlib.util import find_spec

import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed

from localrl.data.conversations import from_episode
from localrl.envs.own.call_cache import CallCache
from localrl.envs.protocol import StepResult
from localrl.errors import InputError
from localrl.export.ollama.server import free_port
from localrl.files import write_json
from localrl.harness.transcript import record_of
from localrl.isolation import child
from localrl.recipe.loading import load_recipe
from localrl.records import Action, Task
from localrl.runs.folder import FORMAT, RunFolder
from localrl.runs.identity import evaluation_identity, identity
from localrl.runtime.loading import Runtime
from localrl.serve.client import ClientEnv, RequestSpec
from localrl.serve.requests import Request
from tests.support.agents import calls
from tests.support.own import runtimes
from tests.support.playing import Answering, Script, call, play_one

pytestmark = pytest.mark.slow

FUNCTIONS = '''"""You keep the stock."""
from os.path import join
from pathlib import Path

stock = {"tea": 1}


def count(item: str):
    """Count an item.

    Args:
        item: Its name.
    """
    with Path(__file__).with_name("runs").open("a") as log:
        log.write(".")
    return {"item": item, "left": stock[item], "fresh": True, "note": None}


def add(item: str):
    """Add one.

    Args:
        item: Its name.
    """
    stock[item] += 1
    return "Added."


def brief(completions): ...


def _helper(): ...
'''
SERVER = '''
import os, sys
from mcp.server import MCPServer

server, stock = MCPServer("stock"), {"tea": 1}


@server.tool()
def add(item: str, amount: int = 1) -> str:
    """Add some."""
    if item == "bomb":
        os._exit(1)
    stock[item] += amount
    return f"Now {stock[item]}."


server.run(*(["streamable-http"] if sys.argv[1:] else []), **({"port": int(sys.argv[1])} if sys.argv[1:] else {}))
'''
ROWS = [{"question": "How much tea?", "answer": 2}]
COUNT, ADD = ("count", {"item": "tea"}), ("add", {"item": "tea"})
needs_mcp = pytest.mark.skipif(not find_spec("mcp"), reason="the mcp extra is not installed")


@pytest.fixture
def runtime_of(tmp_path):
    yield from runtimes(tmp_path)


def test_functions_are_tools_and_a_reply_may_call_several(runtime_of):
    runtime = runtime_of(FUNCTIONS, {"name": "tools", "answer_form": ""}, rows=ROWS)
    script = Script(calls(ADD, ("other", {})), calls(ADD, COUNT), "2")
    episode = play_one(runtime.engine, script)
    assert (episode.ending, episode.tool_calls, [turn.valid for turn in episode.turns]) == (
        "won",
        2,
        [False, True, True],
    )
    first, last = script.requests[0], script.requests[-1]
    assert [message["content"] for message in first.messages] == ["You keep the stock.", "How much tea?"]
    assert [tool["function"]["name"] for tool in first.tools] == ["add", "count"]
    added, counted = (message["content"] for message in last.messages[-2:])
    assert (added, json.loads(counted)) == ("Added.", {"item": "tea", "left": 2, "fresh": True, "note": None})
    assert 'add(item="tea"); count(item="tea")' in record_of(episode, 4000)
    assert from_episode(episode, runtime.engine.spec).exchanges[-1][0][-3:] == last.messages[-3:]
    assert play_one(runtime.engine, Script(calls(COUNT, ("_helper", {})))).ending == "flagged"

    recipe, request = runtime.recipe, Request(messages=first.messages, tools=first.tools)
    served = RequestSpec(ClientEnv(several_calls=True), request, recipe.agent, recipe.harness, True)
    assert served.system_for("Mine.") == "Mine."


def test_a_read_only_call_runs_once_in_a_group_and_again_after_a_change(runtime_of, tmp_path):
    runtime = runtime_of(FUNCTIONS, {"name": "tools", "read_only": ["count"]}, rows=ROWS)
    jobs, script = (
        [(runtime.env.tasks("train")[0], seed) for seed in range(4)],
        Script(*map(calls, (COUNT, ADD, COUNT)), "2"),
    )
    for runs in (2, 4):  # A later group asks again.
        episodes = runtime.engine.play(jobs, script, runtime.experience)
        assert len((tmp_path / "runs").read_text()) == runs
    for episode in episodes:
        assert [json.loads(episode.turns[number].observation)["left"] for number in (0, 2)] == [1, 2]
        assert ([turn.read_only for turn in episode.turns], episode.tool_calls) == ([True, False, True, False], 3)
    with pytest.raises(InputError, match="read_only: there is no tool 'cuont'"):
        runtime_of(FUNCTIONS, {"name": "tools", "read_only": ["cuont"]}, rows=ROWS)


def test_logs_that_open_alike_never_share_a_result():
    cache, ask = CallCache(["balance"]), Action("balance", {})
    views = {name: cache.for_episode(Task("log-1", "task", row={"customer": name}), "My balance?") for name in "ab"}
    assert [view.step(ask, lambda _, name=name: StepResult(name)).observation for name, view in views.items()] == [
        *"ab"
    ]


def test_a_run_of_the_first_release_keeps_its_prompts(runtime_of, tmp_path):
    recipe = runtime_of(FUNCTIONS, {"name": "tools", "answer_form": ""}, rows=ROWS).recipe
    raw, stored, run = recipe.model_dump(), identity(recipe), RunFolder(tmp_path / "run")
    for name in ("read_only", "legacy_prompts", "grader"):
        del raw["env"][name], stored[f"env.{name}"]
    assert "agent.ollama_form" not in evaluation_identity(recipe, None)
    run.adapter("sft").mkdir(parents=True)
    run.recipe.write_text(json.dumps(raw))
    write_json(run.path / "run.json", FORMAT, {"settings": stored})
    with (
        pytest.raises(InputError, match=r"(?s)env\.legacy_prompts: True.*mode=off env\.legacy_prompts=true"),
        run.claimed(recipe),
    ):
        pass
    with run.claimed(load_recipe(run.recipe)), Runtime(load_recipe(run.recipe)) as runtime:
        episode = play_one(runtime.engine, Script(calls(COUNT), "2"))
    assert "one tool call at a time" in episode.system and "'fresh': True" in episode.turns[0].observation


@needs_mcp
def test_each_episode_has_its_own_mcp_server_whose_crash_costs_only_that(runtime_of, tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    runtime = runtime_of("", {"name": "mcp", "command": [sys.executable, str(tmp_path / "server.py")]}, rows=ROWS)
    assert runtime.env.tools[0]["function"]["parameters"]["properties"]["amount"]["default"] == 1
    for _ in range(2):
        episode = play_one(runtime.engine, Script(call("add", item="milk"), calls(ADD), "Answer: 2"))
        assert (episode.ending, episode.turns[0].valid, episode.turns[1].observation) == ("won", False, "Now 2.")
    crashed = play_one(runtime.engine, Answering(lambda request: call("add", item="bomb")))
    assert crashed.failed and "MCP server failed" in crashed.error
    with pytest.raises(InputError, match=r"env\.command.*no stock"):
        runtime_of("", {"name": "mcp", "command": [sys.executable, "-c", "exit('no stock')"]}, rows=ROWS)


@needs_mcp
def test_an_mcp_server_gets_only_the_variables_that_are_named(runtime_of, monkeypatch):
    command = [sys.executable, "-c", "import os; exit(str([name for name in os.environ if name.startswith('MY_')]))"]
    env = {"name": "mcp", "command": command, "pass_env": ["MY_SHOP"]}
    with pytest.raises(InputError, match="MY_SHOP is not set"):
        runtime_of("", env, rows=ROWS)
    for name in ("MY_SHOP", "MY_KEY"):
        monkeypatch.setenv(name, "x")
    with pytest.raises(InputError, match=r"\['MY_SHOP'\]"):
        runtime_of("", env, rows=ROWS)


@needs_mcp
def test_a_running_mcp_server_is_reached_by_its_address(runtime_of, tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    port = free_port()
    with child([sys.executable, str(tmp_path / "server.py"), str(port)]):
        until_it_listens = Retrying(stop=stop_after_delay(120), wait=wait_fixed(0.1))
        with closing(until_it_listens(socket.create_connection, ("127.0.0.1", port))):
            runtime = runtime_of("", {"name": "mcp", "url": f"http://127.0.0.1:{port}/mcp"}, rows=ROWS)
            assert play_one(runtime.engine, Script(calls(ADD), "Answer: 2")).turns[0].observation == "Now 2."
