"""Unmodified agents take GRPO steps. A tiny model is first taught each one's calls, from a scripted episode."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import localrl
from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message
from localrl.recipe import yaml_io
from localrl.runs.logs import read_episodes
from tests.support.agents import agent_runtime, calls, play_all, write_agent
from tests.support.grpo_runs import grpo_steps
from tests.support.models import random_model, small_tokenizer
from tests.support.playing import Script
from tests.support.servers import completion, mock_server

pytestmark = pytest.mark.slow

CLIENT = """
from openai import OpenAI

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object", "properties": {}}}}]


def rollout(task, base_url, api_key, model):
    client, messages = OpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": task["question"]}]
    while True:
        message = client.chat.completions.create(model=model, messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return message.content
        messages += [message, *({"role": "tool", "tool_call_id": c.id, "content": "found"} for c in message.tool_calls)]
"""
AGENTS_SDK = '''
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)


@function_tool
def search(query: str) -> str:
    """Search."""
    return "found"


async def rollout(task, base_url, api_key, model):
    chat = OpenAIChatCompletionsModel(model, AsyncOpenAI(base_url=base_url, api_key=api_key))
    result = Runner.run_streamed(Agent(name="helper", model=chat, tools=[search]), task["question"])
    async for _ in result.stream_events():
        pass
    return result.final_output
'''
MINI = """
import json, os, re, sys

os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", MSWEA_GLOBAL_CONFIG_DIR=os.path.dirname(__file__))
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel


class EchoOnly(LocalEnvironment):
    def execute(self, action, **options):
        is_safe = re.fullmatch(r"echo \\w+(; echo \\w+)?", str(action["command"]))
        return super().execute(action if is_safe else {"command": "false"}, **options)


model = LitellmModel(model_name="openai/localrl", cost_tracking="ignore_errors")
agent = DefaultAgent(model, EchoOnly(), system_template="Use bash.", instance_template="{{task}}")
print(json.dumps({"answer": agent.run(json.load(sys.stdin)["question"])["submission"]}))
"""
ROWS = [{"question": "Is it so?", "answer": "yes"}]


def submit(word):
    return calls(("bash", {"command": f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo {word}"}))


def teach(folder, episode, other_reply):
    """The model repeats the episode, and ends it with its last reply or the other, as often."""
    lessons = [(*request, turn.message) for request, turn in zip(episode.requests(), episode.turns, strict=True)]
    lessons.append((*lessons[-1][:2], other_reply))
    draft = ChatFormat(small_tokenizer(["text"]), tools=True)
    chat = ChatFormat(small_tokenizer([draft.render([*m, r], tools, False) for m, tools, r in lessons]), tools=True)
    chat.ollama_form = True
    model = random_model("llama", chat.tokenizer, initializer_range=0.05)
    pairs = [chat.target(messages, reply, tools) for messages, tools, reply in lessons]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=100, pct_start=0.1)
    for _ in range(100):
        for prompt, reply in pairs:
            labels = torch.tensor([[-100] * len(prompt) + reply])
            model(torch.tensor([prompt + reply]), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    model.save_pretrained(folder)
    chat.tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("kind", ["openai", "agents-sdk", "mini-swe-agent"])
def test_an_unmodified_agent_takes_grpo_steps_on_the_tokens_that_were_sampled(tmp_path, kind):
    source, env, tool = CLIENT if kind == "openai" else AGENTS_SDK, {}, "search"
    script, other = Script(calls(("search", {"query": "it"})), "yes"), assistant_message("no")
    if kind == "agents-sdk" and not find_spec("agents"):
        pytest.skip("openai-agents is not installed")
    if kind == "mini-swe-agent":
        if not (mini := shutil.which("mini")):
            pytest.skip("mini-swe-agent is not on the PATH")
        command = [str(Path(mini).resolve().with_name("python")), str(tmp_path / "mine.py")]
        source, env, tool = MINI, {"command": command}, "bash"
        script, other = Script(calls(("bash", {"command": "echo hello"})), submit("yes")), submit("no").message
    with agent_runtime(tmp_path, source, ROWS, max_steps=3, **env) as runtime:
        (shown,) = play_all(runtime, script)
    assert shown.won, shown.error + shown.reason
    teach(tmp_path / "model", shown, other)

    steps, size = (1, 3) if env else (2, 4)  # Each start of mini-swe-agent takes seconds.
    recipe = {
        "model": {"name": str(tmp_path / "model"), "precision": "float32", "quantization": "none", "max_length": 512},
        "env": runtime.recipe.env.model_dump(),
        "agent": {"max_reply_tokens": 48},
        "grpo": {"steps": steps, "tasks_per_step": 1, "group_size": size, "validate_every": 0},
    }
    recipe["grpo"]["rewards"] = {"success": {}, "tool_cost": {}}
    (tmp_path / "recipe.yaml").write_text(yaml_io.dump(recipe))
    localrl.run(tmp_path / "recipe.yaml", out=tmp_path / "run")
    rows = grpo_steps(tmp_path / "run")
    updated = [row for row in rows if "sampler_gap" in row]
    print(kind, [(row["sampler_gap"], row["success"], row["calls_by_name"]) for row in updated])
    assert updated and all(row["sampler_gap"] < 1e-4 and row["grad_norm"] > 0 for row in updated)
    assert all(row["failed"] == 0 and row["calls_by_name"][tool] > 0 for row in rows)
    won = next(e for e in read_episodes(tmp_path / "run/episodes/grpo-000001.jsonl") if e.won and len(e.turns) == 2)
    first, second = won.tokens()
    assert second.kept == len(first.added) + len(first.reply)


def test_the_present_model_demonstrates_inside_the_agent_and_is_the_baseline(apprentice, tmp_path):
    def present(path, body):
        if json.loads(body)["messages"][-1]["role"] == "tool":
            return completion("yes")
        search = {"id": "a", "type": "function", "function": {"name": "search", "arguments": "{}"}}
        return 200, {"choices": [{"message": {"content": None, "tool_calls": [search] * 2}}]}

    rows = [{"question": f"Is {number} a number?", "answer": "yes"} for number in range(4)]
    with mock_server(present) as address:
        recipe = {
            "model": {"name": str(apprentice), "precision": "float32", "quantization": "none", "max_length": 1024},
            "env": write_agent(tmp_path, CLIENT, rows, held_out=0.5, max_steps=2),
            "agent": {"max_reply_tokens": 128},
            "sft": {"demonstrations": 2, "teacher": {"base_url": f"{address}/v1", "model": "present"}},
            "eval": {"models": ["sft"]},
        }
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        run = localrl.run(tmp_path / "recipe.yaml", out=tmp_path / "run")["path"]
        ours, theirs = localrl.evaluate(run, against=[f"{address}/v1#present"])["comparison"]["cells"]
    shown = read_episodes(Path(run, "episodes/demonstrations-000001.jsonl"))
    assert [(episode.won, episode.tool_calls) for episode in shown] == [(True, 2)] * 2
    assert (theirs["pass"]["1"]["success"], theirs["calls_by_name"]) == (1, {"search": 2})
    assert (ours["pass"]["1"]["tasks"], ours["failed"]) == (2, 0)
