"""A short quickstart on the real model, scored as a GGUF file and through real servers."""

import json
import shutil
from pathlib import Path

import pytest

import localrl
from benchmarks.builds import llama_server
from localrl.export.ollama.server import free_port
from tests.support import commands
from tests.support.servers import mock_server

TASKS = "eval.tasks={seen: 3}"


@pytest.fixture(scope="module")
def quickstart(tmp_path_factory):
    short = ["sft.demonstrations=24", "sft.batch_size=2", "grpo.steps=1", "grpo.tasks_per_step=1", "grpo.group_size=2"]
    cheap = [TASKS, "eval.models=[grpo]", "export.to=gguf,q4_k_m", "export.play=0", "export.check_tokens=600"]
    return localrl.run("quickstart", short + cheap, tmp_path_factory.mktemp("runs") / "quickstart")


def gguf_of(summary):
    return Path(summary["path"], "export", summary["export"]["builds"][0]["path"])


def assert_plays_alike(score, summary):
    trained = summary["eval"]["grpo"]
    assert score["harness"] == trained["harness"]
    assert (score["episodes"], score["cut_off"]) == (3, 0)
    assert score["steps"] - score["invalid"] > 1
    assert abs(score["success"] - trained["success"]) < 0.5


@pytest.mark.slow
def test_smaller_builds_are_further_from_the_trained_model(quickstart):
    q8, q4 = quickstart["export"]["builds"]
    assert q8["kl"] < q8["kl_base"] / 10
    assert q8["kl"] < q4["kl"] < q4["kl_base"] / 3
    assert q8["bytes"] > q4["bytes"]
    assert q8["merge_base"]["kl"]["original"] > q8["kl"]


@pytest.mark.slow
def test_a_gguf_file_is_scored_with_its_runs_harness(quickstart):
    result = commands.localrl("eval", gguf_of(quickstart), "--json")
    assert_plays_alike(json.loads(result.stdout)["gguf"], quickstart)


@pytest.mark.slow
def test_llama_server_serves_the_gguf_file(quickstart):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH")
    with llama_server(gguf_of(quickstart), "--ctx-size", "4096") as address:
        assert_plays_alike(localrl.evaluate(address, recipe=quickstart["path"])["endpoint"], quickstart)


def test_a_registered_model_is_served_by_ollama(quickstart, ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{free_port()}")
    assert "No Ollama is running" in commands.localrl("export", quickstart["path"], "--register", "agent").stderr
    monkeypatch.setenv("OLLAMA_HOST", ollama.address)
    result = commands.localrl("export", quickstart["path"], "--register", "agent", "--play", "0")
    assert result.exit_code == 0, result.stderr
    result = commands.localrl(
        "eval", f"{ollama.address}/v1", "--model", "agent", "--recipe", quickstart["path"], "--json"
    )
    assert_plays_alike(json.loads(result.stdout)["endpoint"], quickstart)


def test_an_endpoint_that_refuses_unknown_fields_or_long_prompts_is_still_scored():
    requests = []

    def endpoint(path, body):
        if path.endswith("/models"):
            return 200, {"data": [{"id": "only"}]}
        requests.append(request := json.loads(body))
        if "chat_template_kwargs" in request:
            return 400, {"error": {"message": "Unknown parameter: chat_template_kwargs"}}
        if len(request["messages"]) > 2:
            return 400, {"error": {"message": "The request exceeds the available context size."}}
        return 200, {"choices": [{"message": {"role": "assistant", "content": "track"}, "finish_reason": "stop"}]}

    with mock_server(endpoint) as address:
        result = commands.localrl("eval", f"{address}/v1", "eval.tasks=2", "--recipe", "quickstart", "--json")
    score = json.loads(result.stdout)["endpoint"]
    assert (score["endings"], score["harness_calls"], score["tokens"]) == ({"out_of_context": 2}, 1, None)
    assert {(request["model"], request["temperature"], request["max_tokens"]) for request in requests} == {
        ("only", 0, 10)
    }
    assert "no experience" in result.stderr


@pytest.mark.slow
def test_a_target_that_cannot_be_scored_is_named(tmp_path):
    (tmp_path / "text.gguf").write_text("text")
    (tmp_path / "cut.gguf").write_text("GGUF")
    with mock_server(lambda path, body: (200, {"data": [{"id": "a"}, {"id": "b"}]})) as address:
        for arguments, cause in [
            ([tmp_path / "none.gguf"], "does not exist"),
            ([tmp_path / "text.gguf"], "not a GGUF file"),
            ([tmp_path / "cut.gguf"], "cannot load"),
            ([tmp_path, "--model", "a"], "for an endpoint"),
            ([address], "--model: a, b"),
            ([address, "--api-key-env", "LOCALRL_UNSET"], "not set"),
            ([address.replace("//", "//me:secret@")], "no credentials"),
        ]:
            result = commands.localrl("eval", *arguments, "--recipe", "quickstart")
            assert (result.exit_code, cause in result.stderr, "secret" in result.stderr) == (2, True, False), (
                result.stderr
            )
