"""Whole runs on a tiny model."""

import json
from statistics import fmean

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import localrl
from localrl.evaluation.intervals import paired_difference, success_interval
from localrl.harness.experience import Experience
from localrl.recipe.loading import load_recipe
from localrl.rewards.combined import Rewards
from localrl.runs.logs import read_episodes
from localrl.runtime.loading import Runtime
from localrl.train.grpo.trainer import GrpoTrainer
from tests.support.grpo_runs import from_sft, grpo_steps


def test_reward_rises_and_it_is_the_price_that_lowers_calls(tiny_recipe, tiny_run, tmp_path):
    def train(price):
        rewards = f"grpo.rewards={{success: {{}}, harness_cost: {{price: {price}}}}}"
        overrides = [*from_sft(tiny_run), "eval=null", "grpo.steps=32", "grpo.tasks_per_step=6", "grpo.kl=0", rewards]
        localrl.run(
            tiny_recipe, [*overrides, "grpo.learning_rate=2e-3", "grpo.schedule=constant"], tmp_path / str(price)
        )
        return grpo_steps(tmp_path / str(price))

    def mean(steps, key):
        return fmean(step[key] for step in steps)

    priced, free = train(0.15), train(0)
    assert mean(priced[-8:], "reward") > mean(priced[:8], "reward") + 0.1
    assert mean(priced[-8:], "harness_calls") < mean(free[-8:], "harness_calls") - 0.5


def test_the_run_folder_holds_what_it_promises(tiny_run, apprentice):
    summary = json.loads((tiny_run / "summary.json").read_text())
    assert summary["format"] == 1
    assert {"torch", "trl", "localrl"} <= set(summary["versions"])
    assert set(summary["seconds"]) == {"demonstrations", "sft", "grpo", "eval"}
    for name, stage in (("base", "grpo"), ("sft", "sft"), ("grpo", "grpo")):
        score, seen = summary["eval"][name], read_episodes(tiny_run / f"episodes/eval-{name}.jsonl")[:8]
        assert (score["episodes"], score["success"]) == (8, fmean(episode.won for episode in seen))
        assert score["harness_calls"] == fmean(episode.harness_calls for episode in seen)
        assert score["interval"][0] <= score["success"] <= score["interval"][1]
        assert score["harness"]["experience_digest"] == Experience.load(tiny_run / stage / "experience.json").digest
    assert load_recipe(tiny_run / "recipe.yaml").grpo.steps == 4
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(apprentice), tiny_run / "grpo/adapter")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_each_reward_term_is_logged_apart_and_tokens_record_their_policy(tiny_run):
    for step in grpo_steps(tiny_run):
        assert set(step["rewards"]) == {"success", "call_budget", "protect_wins"}
        assert sum(step["rewards"].values()) == pytest.approx(step["reward"])
        episodes = read_episodes(tiny_run / f"episodes/grpo-{step['step']:06d}.jsonl")
        assert {v for episode in episodes for tokens in episode.tokens() for v in tokens.versions} == {step["step"] - 1}


def test_a_linear_schedule_lowers_the_rate(tiny_run):
    assert [step["learning_rate"] for step in grpo_steps(tiny_run)] == pytest.approx([4e-3, 3e-3, 2e-3, 1e-3])


@pytest.mark.slow
def test_grpo_warms_up_and_both_stages_decay_their_weights(tiny_recipe, tmp_path):
    overrides = ["eval=null", "sft.demonstrations=8", "sft.learning_rate=1e-2", "grpo.steps=3", "grpo.warmup_steps=1"]
    overrides += ["grpo.schedule=constant", "sft.epochs=4"]
    norms = {}
    for decay in (0, 1):
        run = tmp_path / str(decay)
        localrl.run(tiny_recipe, [*overrides, f"sft.weight_decay={decay}", f"grpo.weight_decay={decay}"], run)
        trained = "sft/undone" if (run / "sft/undone").exists() else "sft/adapter"  # Validation may reject this rate.
        folders = (trained, "sft/adapter", "grpo/adapter")
        adapters = (load_file(run / folder / "adapter_model.safetensors") for folder in folders)
        norms[decay] = [sum(w.norm() for name, w in one.items() if "lora_A" in name) for one in adapters]
        assert [step["learning_rate"] for step in grpo_steps(run)] == pytest.approx([2e-3, 4e-3, 4e-3])
    assert norms[1][0] < 0.99 * norms[0][0]
    assert norms[1][2] / norms[1][1] < 0.997 * norms[0][2] / norms[0][1]


def test_the_kl_reference_is_the_sft_policy(tiny_run):
    first, *_, last = grpo_steps(tiny_run)
    assert first["kl"] == 0
    assert last["kl"] > 0


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["grpo.temperature=1.3", "harness.window=2", "grpo.step_credit=1", "grpo.updates_per_step=2"],
        ["model.share_prefixes=false", "harness.mode=always_on"],
    ],
)
def test_sampler_and_trainer_agree_through_updates_and_the_base_never_moves(tiny_recipe, tiny_run, overrides):
    recipe = load_recipe(tiny_recipe, [*from_sft(tiny_run), "grpo.rewards=[invalid_actions, diversity]", *overrides])
    runtime = Runtime(recipe)

    def base():
        return {
            name: tensor.clone() for name, tensor in runtime.policy.model.state_dict().items() if "lora_" not in name
        }

    before, adapter = base(), runtime.policy.weights()
    grpo = GrpoTrainer(runtime.actor, recipe.grpo, Rewards(recipe.grpo), runtime.experience)
    assert all(grpo.step(step)[1]["sampler_gap"] < 2e-5 for step in range(1, 6))
    assert all(not torch.equal(weight, adapter[name]) for name, weight in runtime.policy.weights().items())
    assert any(tensor.dtype == torch.uint8 for tensor in before.values())
    assert all(torch.equal(tensor, before[name]) for name, tensor in base().items())


def test_a_flat_stretch_is_shown_and_explained(tiny_recipe, tmp_path, capsys):
    localrl.run(tiny_recipe, ["sft=null", "eval=null", "env.max_steps=1", "grpo.steps=5"], tmp_path)
    assert [step["flat_groups"] for step in grpo_steps(tmp_path)] == [1] * 5
    output = capsys.readouterr().err
    assert "flat 100%" in output
    assert "No episode is won" in output


def test_a_linear_attention_model_goes_through_training_with_tool_calls(random_models, tiny_recipe, tmp_path):
    overrides = [f"model.name={random_models['qwen3_5_text']}", "model.max_length=4096", "agent.actions=tools"]
    overrides += [
        "sft.demonstrations=4",
        "grpo.steps=1",
        "grpo.tasks_per_step=1",
        "agent.max_invalid=2",
        "eval.tasks=1",
    ]
    (tmp_path / "odd.py").write_text("def odd(episodes): return [next(e.tokens()).reply[0] for e in episodes]")
    overrides += [
        f"grpo.rewards.odd.file={tmp_path / 'odd.py'}",
        "grpo.protect_wins=false",
        "agent.max_reply_tokens=99",
    ]
    assert list(localrl.run(tiny_recipe, overrides, tmp_path / "run")["eval"]) == ["base", "sft", "grpo"]
    (step,) = grpo_steps(tmp_path / "run")
    assert step["grad_norm"] > 0
    assert step["sampler_gap"] < 1e-4


def test_intervals_match_worked_values():
    assert success_interval(85, 100) == pytest.approx((0.7672, 0.9069), abs=1e-4)
    assert success_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    # The differences 1, 1, 0, 0 have a standard error of 0.2887, and t is 3.182 at 3 degrees of freedom.
    assert paired_difference([1, 1, 1, 0], [0, 0, 1, 0]) == pytest.approx((0.5, -0.4187, 1), abs=1e-4)
