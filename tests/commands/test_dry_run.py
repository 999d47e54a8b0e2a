"""`localrl check`, and the tutorial from logs to Ollama."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import localrl
from tests.support import commands
from tests.support.agents import function
from tests.support.models import small_tokenizer
from tests.support.servers import completion, mock_server

pytestmark = pytest.mark.slow
TUTORIAL = Path(__file__).parents[2] / "docs/tutorials/own-agent.md"


@pytest.fixture(scope="module")
def no_weights(tmp_path_factory):
    from transformers import LlamaConfig

    folder = tmp_path_factory.mktemp("tokenizer")
    small_tokenizer(["Answer with the price alone."]).save_pretrained(folder)
    LlamaConfig(max_position_embeddings=8192).save_pretrained(folder)
    return f"model.name={folder}"


@pytest.fixture
def mine(tmp_path):
    return localrl.init("own-agent", tmp_path / "mine")


def test_the_example_passes_with_no_weights_and_its_calls_are_estimated(mine, no_weights):
    result = commands.localrl("check", mine, no_weights, "agent.max_reply_tokens=99", "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["ok"], found["problems"]) == (0, True, [])
    assert [(one["won"], one["turns"], one["rewards"]["tool_cost"]) for one in found["episodes"]] == [
        (True, 2, -0.25)
    ] * 3
    assert "price alone" in found["prompt"] and "additionalProperties" not in found["prompt"]
    searches = mine.with_name("data").joinpath("logs.jsonl").read_text().count('"role":"tool"')
    assert found["estimate"]["episodes"] == 32 * 4 * 6 + 3 * 40
    assert found["estimate"]["tool_calls"] == round(888 * searches / 200)


def test_it_names_what_would_spoil_the_run(mine, no_weights, tmp_path):
    source = function("return ask(base_url, api_key, 'Why?', tools=[SEARCH]) or ''")
    mine.with_name("agent.py").write_text(source + "def odd(episodes): print('noise'); return [1 / 0]")
    overrides = [f"grpo.rewards.odd.file={mine.with_name('agent.py')}", "grpo.rewards.tool_cost.prices={serch: 1}"]
    result = commands.localrl("check", mine, no_weights, *overrides, "agent.ollama_form=false", "--json")
    problems = "\n".join(json.loads(result.stdout)["problems"])
    causes = ["system prompt of sft.data", "tools of sft.data", "drops additionalProperties", "ZeroDivision", "'serch'"]
    assert result.exit_code == 1 and [cause for cause in causes if cause not in problems] == []


@pytest.mark.parametrize(
    ("line", "override", "cause"),
    [
        ("return 1", "seed=0", "made no request"),
        ("ask(base_url, api_key, 'Why?'); return 42", "seed=0", "str(answer)"),
        ("int(ask(base_url, api_key, 'Why?') + 'x')", "seed=0", "ValueError at agent.py"),
        ("return ask(base_url, api_key, 'Why? ' * 300)", "model.max_length=256", "need model.max_length="),
    ],
)
def test_an_agent_that_cannot_play_is_a_problem(mine, no_weights, line, override, cause):
    mine.with_name("agent.py").write_text(function(line))
    result = commands.localrl("check", mine, no_weights, "sft=null", override)
    assert result.exit_code == 1 and cause in result.stdout


def test_an_expert_or_a_teacher_plays_where_there_is_one(mine, no_weights):
    found = localrl.check("quickstart", [no_weights, "model.max_length=2048", "agent.max_reply_tokens=99"])
    assert (found["problems"], found["player"]) == ([], "the scripted expert")
    assert any(episode["won"] for episode in found["episodes"])
    with mock_server(lambda path, body: completion("No idea.")) as address:
        teacher = f"sft={{demonstrations: 4, teacher: {{base_url: '{address}/v1', model: big}}}}"
        found = localrl.check(mine, [no_weights, teacher])
    assert found["player"].endswith("big") and "SFT imitates only wins" in found["notes"][0]


def test_the_tutorial_leads_from_logs_to_the_same_agent_on_ollama(smol_shaped, ollama, tmp_path, monkeypatch):
    """With a tiny random model, at the size of a smoke run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OLLAMA_HOST", ollama.address)
    tiny = [f"model.name={smol_shaped}", "model.precision=float32", "model.quantization=none"]
    extra = {"check": tiny, "run": [*tiny, "export.to=f16,ollama", "--smoke", "--out", "runs/mine"]}
    blocks = re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    *ours, agent = (shlex.split(line, comments=True) for block in blocks for line in block.splitlines())
    assert [words[1] for words in ours] == ["init", "check", "run", "export"]
    for _, name, *arguments in ours:
        result = commands.localrl(name, *arguments, *extra.get(name, ()))
        assert result.exit_code == 0, result.stdout + result.stderr
    assert len(Path("mine/recipe.yaml").read_text().splitlines()) <= 15
    summary = json.loads(Path("runs/mine/summary.json").read_text())
    assert summary["export"]["builds"][-1]["ok"] and summary["eval"]["grpo"]["failed"] == 0

    words = [word.replace("http://localhost:11434", ollama.address) for word in agent[1:]]
    assert f"{ollama.address}/v1" in words
    assert subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True).stdout.strip()
