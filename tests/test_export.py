import json

import pytest
import torch
from llama_cpp import Llama
from transformers import AutoModelForCausalLM, AutoTokenizer

import localrl
from localrl.chat.format import ChatFormat
from localrl.export import merge
from localrl.recipe.loading import load_recipe
from localrl.runs.logs import read_episodes, read_metrics
from localrl.workbench import Workbench
from tests.support import commands
from tests.support.models import perturb, relative_error, tuned_policy


def divergence(first, second):
    first, second = first.float().log_softmax(-1), second.float().log_softmax(-1)
    return (first.exp() * (first - second)).sum(-1).mean().item()


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_5_text"])
@torch.no_grad()
def test_the_merged_model_is_the_trained_one(random_models, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(merge, "_SHARD_BYTES", 50_000)
    policy, ids = tuned_policy(random_models[architecture]), torch.arange(40)[None]
    perturb(policy, size=0.02)
    merge.write_merged(policy, ChatFormat(AutoTokenizer.from_pretrained(random_models[architecture])), tmp_path / "m")
    merged, report = AutoModelForCausalLM.from_pretrained(tmp_path / "m", dtype="float32", output_loading_info=True)
    assert not any(report.values())
    assert len(list((tmp_path / "m").glob("*.safetensors"))) > 1
    trained = policy.model(input_ids=ids).logits
    with policy.model.disable_adapter():
        assert relative_error(policy.model(input_ids=ids).logits, trained) > 0.3
    assert relative_error(merged(ids).logits, trained) < 0.02


@torch.no_grad()
def logits_of(run, ids):
    policy = Workbench(load_recipe(run / "recipe.yaml", ["model.precision=float32"])).policy
    base = policy.model(input_ids=torch.tensor([ids])).logits[0]
    policy.load(run / "grpo/adapter")
    return base, policy.model(input_ids=torch.tensor([ids])).logits[0]


def test_a_short_quickstart_on_the_real_model_exports_what_it_trained(tmp_path):
    overrides = ["sft.demonstrations=24", "sft.batch_size=2", "grpo.steps=1", "grpo.tasks_per_step=1", "eval.tasks=1"]
    summary = localrl.run("quickstart", overrides, tmp_path)
    (episode,) = read_episodes(tmp_path / "episodes/export-gguf.jsonl")
    assert any(turn.valid for turn in episode.turns)
    assert not episode.turns[0].cut_off

    ids = episode.turns[0].tokens.added + episode.turns[0].tokens.reply
    exported = Llama(str(tmp_path / summary["export"]["gguf"]), n_ctx=256, logits_all=True, verbose=False)
    exported.eval(ids)
    base, trained = logits_of(tmp_path, ids)
    assert divergence(trained, torch.tensor(exported.scores[: len(ids)])) < divergence(trained, base) / 10
    assert exported.token_eos() == AutoTokenizer.from_pretrained(tmp_path / "export/merged").eos_token_id


def test_sft_on_tool_calls_exports_the_template_that_it_trained_with(public_data, smol_shaped, tmp_path):
    data = str(public_data / "sft/openai_tool_calls_stock.jsonl")
    recipe = {"model": {"name": str(smol_shaped)}, "sft": {"data": [data], "learning_rate": 0.01}, "export": {}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    summary = localrl.run(tmp_path / "r.yaml", out=tmp_path / "run")
    first, *_, last = read_metrics(tmp_path / "run/metrics.jsonl")
    assert last["loss"] < first["loss"]
    exported = Llama(str(tmp_path / "run" / summary["export"]["gguf"]), vocab_only=True, verbose=False)
    template = AutoTokenizer.from_pretrained(tmp_path / "run/export/merged").chat_template
    assert exported.metadata["tokenizer.chat_template"] == template
    assert "<tool_call>" in template


@pytest.mark.parametrize(
    ("script", "cause"),
    [("sys.exit('unknown model')", "unknown model"), ("open(sys.argv[3], 'w').write('GGUF')", "cannot load")],
)
def test_a_failed_conversion_leaves_no_file_and_can_be_retried(smol_shaped, tmp_path, script, cause):
    (tmp_path / "convert_hf_to_gguf.py").write_text(f"import sys\n{script}")
    arguments = ["run", "quickstart", f"model.name={smol_shaped}", "sft=null", "grpo=null", "eval=null"]
    result = commands.localrl(*arguments, f"export.converter={tmp_path}", "--out", tmp_path / "run")
    assert result.exit_code == 1
    assert cause in result.stderr
    assert list((tmp_path / "run/export/gguf").iterdir()) == []
    assert commands.localrl(*arguments, "--out", tmp_path / "run").exit_code == 0
    assert len(list((tmp_path / "run/export/gguf").iterdir())) == 1
