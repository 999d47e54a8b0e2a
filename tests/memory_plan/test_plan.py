import json
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import localrl
from benchmarks.plan_memory import measure
from localrl.memory_plan.plan import require_memory
from localrl.recipe.loading import load_recipe
from tests.support import commands
from tests.support.models import random_model, small_tokenizer


@pytest.fixture(scope="module")
def qwen(public_data):
    return f"model.name={public_data / 'models/Qwen3-8B'}"


@pytest.mark.parametrize(
    ("recipe", "config", "parameters", "gib"),
    [
        ("qwen3-8b-alfworld", "Qwen3-8B", 8_190_735_360, 22),
        ("llama3.1-8b-alfworld", "Llama-3.1-8B-Instruct", 8_030_261_248, 22),
        ("qwen3.5-9b-alfworld", "Qwen3.5-9B", 8_953_803_264, 22),
        ("qwen3-8b-terminal", "Qwen3-8B", 8_190_735_360, 22),
        ("qwen3-8b-t4", "Qwen3-8B", 8_190_735_360, 14),
    ],
)
def test_each_large_recipe_fits_its_gpu(public_data, recipe, config, parameters, gib):
    result = commands.localrl("plan", recipe, f"model.name={public_data / 'models' / config}", "--vram", gib, "--json")
    plan = json.loads(result.stdout)
    assert (plan["parameters"], plan["fits"], plan["advice"]) == (parameters, True, [])
    assert plan["peak_gib"] == pytest.approx(max(sum(parts.values()) for parts in plan["parts"].values()), abs=0.05)
    assert plan["peak_gib"] <= gib
    if gib == 22:
        assert load_recipe(recipe).model.max_length == 8192
        assert list(plan["parts"]) == ["sft", "rollout", "update", "export"]


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["qwen3-8b-agent", "qwen3-8b-maths"])
def test_the_recipes_for_your_own_tasks_fit_24_gb(qwen, recipe):
    assert localrl.plan(recipe, [qwen], 22)["fits"]


@settings(max_examples=4)
@given(st.floats(10.5, 17))
def test_the_advice_makes_a_recipe_fit(qwen, vram):
    plan = localrl.plan("qwen3-8b-alfworld", [qwen], vram)
    assert not plan["fits"]
    assert localrl.plan("qwen3-8b-alfworld", [qwen, *plan["advice"]], vram)["fits"]


def test_the_kv_pool_takes_what_is_needed_or_else_what_the_gpu_has_free(qwen):
    def pool(vram, *overrides):
        plan = localrl.plan("qwen3-8b-alfworld", [qwen, *overrides], vram)
        assert plan["fits"]
        return plan["parts"]["rollout"]["kv_cache"]

    assert load_recipe("qwen3-8b-alfworld").agent.parallel == 64
    assert 10 < pool(24) < pool(48) < 48
    assert pool(24, "agent.parallel=2") == pytest.approx(2 * 8192 * 36 * 2 * 1024 * 2 / 0.9 / 2**30, abs=0.01)


def test_the_other_back_ends_are_planned_with_their_own_samplers(qwen):
    vllm, unsloth = (localrl.plan("qwen3-8b-alfworld", [qwen, f"model.backend={b}"], 24) for b in ("vllm", "unsloth"))
    engine = sum(vllm["parts"]["rollout"][part] for part in ("weights", "kv_cache", "activations", "vllm"))
    assert engine == pytest.approx(0.78 * 23, abs=0.05)
    assert vllm["fits"]
    assert vllm["parts"]["update"]["vllm"] > 0
    assert not unsloth["fits"]  # Its sampler has a cache for each episode.
    assert [change.partition("=")[0] for change in unsloth["advice"]] == ["agent.parallel"]


def test_a_lower_rank_keeps_the_adapters_scale(qwen):
    assert {"model.lora_rank=8", "model.lora_alpha=16"} <= set(localrl.plan("qwen3-8b-alfworld", [qwen], 8.6)["advice"])


def test_a_batch_that_fits_only_with_short_conversations_is_a_warning(qwen, capsys):
    overrides = [qwen, "sft.batch_size=4", "model.memory_gib=23", "model.precision=bfloat16"]
    require_memory(load_recipe("qwen3-8b-alfworld", overrides), ["sft"])
    assert "sft.batch_size=2 sft.accumulation=16" in capsys.readouterr().err


def test_the_table_says_when_nothing_would_fit(qwen):
    output = commands.localrl("plan", "qwen3-8b-alfworld", qwen, "--vram", 6).stdout
    assert all(text in output for text in ("8,190,735,360", "kv_cache", "Disk", "a smaller model"))
    assert commands.localrl("plan", "qwen3-8b-alfworld", qwen, "--vram", 0).exit_code == 2


def test_a_run_is_refused_against_the_free_memory_before_its_weights_are_read(public_data, tmp_path, monkeypatch):
    small_tokenizer(["a"]).save_pretrained(tmp_path / "model")
    shutil.copyfile(public_data / "models/Qwen3-8B/config.json", tmp_path / "model/config.json")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=14 * 2**30))
    overrides = [f"model.name={tmp_path / 'model'}", "export=null", "model.precision=bfloat16"]
    with pytest.raises(localrl.InputError, match=r"14.0 GiB free\. It would fit with: .*gradient_checkpointing=true"):
        localrl.run("quickstart", overrides, tmp_path / "run")


@pytest.mark.slow
def test_the_plan_is_near_the_measured_peak_of_a_small_model(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "vocab_size": 4096}
    random_model("qwen3", small_tokenizer(["a"]), tmp_path, **sizes)
    for row in measure(tmp_path, [512], ["model.precision=float32"]):
        assert row.planned == pytest.approx(row.measured, rel=0.25), row


def test_a_recipe_that_only_serves_has_nothing_to_plan(random_models):
    stages = [f"{name}=null" for name in ("sft", "grpo", "eval", "export")]
    with pytest.raises(localrl.InputError, match="no stage to plan"):
        localrl.plan("quickstart", [f"model.name={random_models['llama']}", *stages, "serve={}"])
