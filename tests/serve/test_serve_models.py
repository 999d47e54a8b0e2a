"""Real models behind the server, and `localrl chat`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from typer.testing import CliRunner

from localrl.cli.main import app
from localrl.commands import serve as serving
from localrl.evaluation.scores import eval_job
from localrl.files import write_json
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_episodes
from localrl.runtime.targets import resolve_target
from localrl.serve.env_client import EnvClient
from tests.support import commands
from tests.support.families import GREETING, QUESTION, TOOL
from tests.support.playing import household_engine
from tests.support.serving import going_on, in_turn, said, scripted, served


def test_a_run_plays_through_the_server_exactly_as_it_was_scored(tiny_run):
    scored = read_episodes(tiny_run / "episodes/eval-grpo.jsonl")
    with served(tiny_run) as server:
        env_client = EnvClient(lambda body: server.client.post("/chat/completions", body=body, cast_to=object), "test")
        played = env_client.play(household_engine(houses=1), [eval_job(episode.task, 0) for episode in scored])
    assert any(episode.won for episode in scored) and any(episode.harness_calls for episode in scored)
    for ours, theirs in zip(played, scored, strict=True):
        assert ours.won == theirs.won
        if theirs.won and all(turn.valid for turn in theirs.turns):
            assert [turn.action for turn in ours.turns] == [turn.action for turn in theirs.turns if not turn.harness]
            assert ours.extra.get("served_calls", 0) == theirs.harness_calls


@pytest.mark.parametrize(
    ("family", "build"), [("qwen3", "export"), ("llama3.1", "adapter"), ("qwen3.5", "export/merged")]
)
def test_a_local_models_calls_and_text_come_out_whole_or_streamed(family_export, family, build):
    options = ["harness.mode=off", "agent.actions=tools", "serve.temperature=0"]
    options += ["model.quantization=none"] * (build == "adapter")
    with served(family_export(family) / build, *options) as server:
        for stream in (False, True):
            first = server.ask([QUESTION], stream, tools=[TOOL])
            (call,) = first.choices[0].message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("look", {"place": "shelf"})
            assert not first.choices[0].message.content
            last = server.ask(going_on([QUESTION], first, "A mug."), stream, tools=[TOOL])
            assert last.choices[0].message.content == "On the shelf."
            (stopped,), (short,) = (
                server.ask(GREETING[:1], stream, **limit).choices for limit in ({"stop": "ay"}, {"max_tokens": 1})
            )
            assert (stopped.message.content, stopped.finish_reason) == ("Good d", "stop")
            assert (short.message.content, short.finish_reason) == ("Good", "length")
        chunks = server.client.chat.completions.create(model="x", messages=GREETING[:1], stream=True)
        assert [text for chunk in chunks if (text := chunk.choices[0].delta.content)] == ["Good", " day", "."]
        with ThreadPoolExecutor(8) as pool:
            replies = pool.map(lambda _: server.ask(GREETING[:1]).choices[0].message.content, range(8))
            assert set(replies) == {"Good day."}
        with pytest.raises(openai.BadRequestError) as failure:
            server.ask("word " * 9000)
        assert failure.value.code == "context_length_exceeded"
        with pytest.raises(openai.BadRequestError, match="format"):
            server.ask("Hi.", response_format={"type": "json_object"})


def test_ollama_can_be_behind_the_server(family_export, ollama):
    ollama.create("served", family_export("qwen3") / "export/ollama/Modelfile")
    options = ["harness.mode=off", "agent.actions=tools", "serve.temperature=0"]
    with served(f"{ollama.address}/v1#served", *options, recipe="quickstart") as server:
        server.service.recipe = server.service.recipe.model_copy(update={"env": None})
        for stream in (False, True):
            first = server.ask([QUESTION], stream, tools=[TOOL])
            assert first.choices[0].message.tool_calls[0].function.name == "look"
            last = server.ask(going_on([QUESTION], first, "A mug."), stream, tools=[TOOL])
            assert last.choices[0].message.content == "On the shelf."
            with pytest.raises(openai.APIError) as failure:  # Ollama would drop the first message.
                server.ask(
                    [{"role": "user", "content": "word " * 9000}, GREETING[1], GREETING[0]], stream, max_tokens=2
                )
            assert failure.value.code == "context_length_exceeded"


def test_chat_shows_a_task_being_played(tiny_run):
    won = next(e for e in read_episodes(tiny_run / "episodes/eval-grpo.jsonl") if e.won and e.harness_calls)
    lines = [
        line
        for turn in won.turns
        for line in (
            [f"[{turn.action.text}] {turn.observation}"] if turn.harness else [turn.action.text, turn.observation]
        )
    ]
    shown = commands.localrl("chat", tiny_run, "--task", won.task.id).stdout
    assert shown.startswith("\n".join([won.opening, *lines, f"{won.task.id}: won."]))
    assert "Did you mean" in commands.localrl("chat", tiny_run, "--task", won.task.id + "x").stderr


def test_chat_talks_and_goes_on_after_an_error():
    script = in_turn(
        said("", ("commit", {"subgoal": "greet"})), said("Hi \x1b[2J."), (500, b"down"), said("Yes."), said("New.")
    )
    with scripted(script) as (upstream, requests):
        result = CliRunner().invoke(app, ["chat", upstream], input="Hello\nLost\nThere?\n/new\nAgain\n")
    assert result.stdout.splitlines()[:2] == ["[commit greet] Now: greet.", "Hi \\x1b[2J."]
    assert [[m["content"] for m in r["messages"] if m["role"] == "user"] for r in requests[-2:]] == [
        ["Hello", "There?"],
        ["Again"],
    ]


@pytest.mark.parametrize(("newer", "expected"), [("q4.gguf", "export/q4.gguf"), (None, "grpo/adapter")])
def test_a_larger_build_of_an_earlier_adapter_is_not_served(tiny_run, tmp_path, newer, expected):
    """With no path, the newer build has failed its check."""
    run = RunFolder(shutil.copytree(tiny_run, tmp_path / "run"))
    builds = [
        {"format": "gguf", "path": "q8.gguf", "bytes": 8, "ok": True, "adapter_digest": "sft"},
        {"format": "gguf", "path": newer, "bytes": 4, "ok": bool(newer), "adapter_digest": "grpo"},
    ]
    write_json(run.export / "check.json", 1, {"builds": builds})
    for name in ("q8.gguf", "q4.gguf"):
        (run.export / name).touch()
    with run.editing_summary() as summary:
        summary.export = {"builds": builds[1:]}
    assert serving._weights_of(resolve_target(str(run.path))).path == run.path / expected
