import json
import shutil

import pytest

from tests.support.commands import in_new_process, localrl

NO_TORCH = "import sys; sys.modules['torch'] = None"


def test_help_needs_no_torch():
    result = in_new_process("--help", prelude=NO_TORCH)
    assert result.returncode == 0
    assert all(command in result.stdout for command in ("run", "recipes", "init", "eval"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["quickstart", "grpo.stpes=3"], "Unknown key 'grpo.stpes'. Did you mean 'grpo.steps'?"),
        (["quickstart", "gpro.steps=3"], "Did you mean 'grpo'?"),
        (["quickstart", "env.huoses=3"], "Unknown key 'env.huoses'. Did you mean 'env.houses'?"),
        (["quickstart", "lora_rank=3"], "Did you mean 'model.lora_rank'?"),
        (["quickstart", "env.name=alfwrld"], "Did you mean 'alfworld'?"),
        (["quickstart", "grpo.rewards.sucess={}"], "Did you mean 'success'?"),
        (["quickstart", "grpo.rewards.harness_cost.prise=1"], "Did you mean 'price'?"),
        (["quickstart", "grpo.rewards.harness_cost.price=-1"], "price: must be greater than or equal to 0"),
        (["quickstart", "grpo.rewards.call_budget={}"], "call_budget.calls is required"),
        (["quickstart", "grpo.group_size=1"], "grpo.group_size: must be greater than or equal to 2, not 1"),
        (["quickstart", "grpo.steps=true"], "grpo.steps: must be a valid integer"),
        (["quickstart", "grpo.learning_rate=.nan"], "grpo.learning_rate: must be a finite number"),
        (["quickstart", "sft.data=[absent.jsonl]"], "sft.data: there is no file or folder at"),
        (["quickstart", "model.name=./absent"], "model.name: there is no folder at"),
        (["quickstart", "model.adapter=."], "is not a LoRA adapter"),
        (["quickstart", "env=null"], "env is not set"),
        (["quickstart", "sft.teacher={base_url: 'http://me:pw@localhost', model: m}"], "no credentials"),
        (["quickstart", "export.converter=."], "has no convert_hf_to_gguf.py"),
        (["quickstart", "seed"], "not an override"),
        (["quikstart"], "Did you mean 'quickstart'?"),
        (["absent.yaml"], "absent.yaml does not exist"),
    ],
)
def test_bad_input_exits_with_2_before_torch_loads_or_anything_is_written(tmp_path, arguments, cause):
    result = in_new_process("run", *arguments, "--out", tmp_path / "run", prelude=NO_TORCH)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("agent.thinking=true", "no place for thinking"),
        ("model.max_length=20", "alone take"),
        ("agent.max_reply_tokens=2", "replies are longer"),
    ],
)
def test_what_the_tokenizer_reveals_is_refused_before_the_weights_load(tiny_recipe, tmp_path, override, cause):
    result = localrl("run", tiny_recipe, override, "--out", tmp_path)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert "Loading" not in result.stderr


def test_recipes_are_listed():
    assert "quickstart " in localrl("recipes").stdout


def test_a_finished_run_prints_its_table_without_loading_the_model(tiny_recipe, tiny_run, tmp_path):
    result = localrl("run", tiny_recipe, "--out", shutil.copytree(tiny_run, tmp_path / "run"))
    assert result.exit_code == 0
    assert all(word in result.stdout for word in ("base", "SFT", "GRPO", "interval", "harness calls", "tokens"))
    assert "Loading" not in result.stderr


def test_eval_repeats_the_runs_scores_and_writes_nothing(tiny_run):
    def contents():
        return {path: path.read_bytes() for path in tiny_run.rglob("*") if path.is_file()}

    before = contents()
    scores = json.loads(localrl("eval", tiny_run, "--json").stdout)
    assert scores == json.loads((tiny_run / "summary.json").read_text())["eval"]
    assert contents() == before


def test_eval_takes_an_adapter_or_a_model(tiny_recipe, tiny_run, apprentice, tmp_path):
    expected = json.loads((tiny_run / "summary.json").read_text())["eval"]
    assert json.loads(localrl("eval", tiny_run / "sft/adapter", "--json").stdout) == {"sft": expected["sft"]}
    options = (f"harness.experience_file={tiny_run}/grpo/experience.json", "--recipe", tiny_recipe, "--json")
    assert json.loads(localrl("eval", apprentice, *options).stdout) == {"base": expected["base"]}
    elsewhere = shutil.copytree(tiny_run / "grpo/adapter", tmp_path / "adapter")
    assert json.loads(localrl("eval", elsewhere, *options).stdout) == {"start": expected["grpo"]}


def test_eval_says_when_it_lacks_a_recipe_or_an_adapter_s_experience(tiny_recipe, tiny_run, tmp_path):
    elsewhere = shutil.copytree(tiny_run / "grpo/adapter", tmp_path / "adapter")

    def warns(*arguments):
        result = localrl("eval", *arguments, "eval.tasks=1")
        assert result.exit_code == 0
        return "no experience to recall" in result.stderr

    refused = localrl("eval", elsewhere)
    assert (refused.exit_code, "--recipe" in refused.stderr) == (2, True)
    assert warns(elsewhere, "--recipe", tiny_recipe)
    assert not warns(elsewhere, "--recipe", tiny_run) and not warns(tiny_run / "grpo/adapter")
    (elsewhere / "training.json").unlink()  # As from another tool.
    refused = localrl("eval", elsewhere, "--recipe", tiny_run)
    assert (refused.exit_code, "model.quantization=nf4" in refused.stderr) == (2, True)


def test_a_merged_model_is_scored_as_it_is_and_never_quantized_again(tiny_recipe, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    assert localrl("run", tiny_recipe, "export.to=[merged]", "--out", run).exit_code == 0
    trained = json.loads((run / "summary.json").read_text())["eval"]["grpo"]
    merged = json.loads(localrl("eval", run / "export/merged", "--json").stdout)["merged"]
    assert merged["harness"] == trained["harness"]
    assert merged["success"] == pytest.approx(trained["success"], abs=0.13)
    refused = localrl("run", tiny_recipe, f"model.name={run / 'export/merged'}", "--out", tmp_path / "next")
    assert refused.exit_code == 2
    assert "round most of its training away" in refused.stderr


def test_eval_with_experience_emptied(tiny_run):
    scores = json.loads(localrl("eval", tiny_run, "eval.empty_experience=true", "eval.models=[grpo]", "--json").stdout)
    assert list(scores) == ["grpo"]
    assert scores["grpo"]["harness"]["experience_entries"] == 0
