"""The episodes and hours that `localrl plan` estimates."""

import json
import shutil

import pytest

import localrl
from localrl.commands.plan import night
from localrl.commands.plan.night import TokenSeconds
from localrl.commands.plan.speed import extrapolated, measure_speed
from localrl.recipe.loading import load_recipe
from tests.support import commands

LIMITS = ["env.max_steps=8", "model.max_length=1000", "agent.max_reply_tokens=20", "grpo.imitation=0"]
BATCH = ["grpo.steps=100", "grpo.tasks_per_step=9", "grpo.group_size=4"]


@pytest.mark.parametrize(
    ("overrides", "shares_prefixes", "share", "steps", "hours"),
    [
        ([], True, 1.0, 100, 12.84),  # 840 * 0.001 + 160 * 0.05 + 1000 * 0.004 s, for 3,600 episodes.
        (["grpo.max_hours=6"], True, 1.0, 46, 5.91),
        (["grpo.max_hours=0.001"], True, 1.0, 1, 0.13),
        (["grpo.imitation=1"], True, 1.0, 100, 14.84),
        ([], True, 0.25, 100, 1.74),  # 2 turns of 5 tokens, in 250.
        ([], False, 1.0, 100, 30.34),  # 4,500 tokens are computed.
        (["agent.preserve_thinking=true"], False, 1.0, 100, 16.34),  # 1,000 of them are trained on.
    ],
)
def test_the_hours_are_as_worked_out_by_hand(overrides, shares_prefixes, share, steps, hours):
    recipe = load_recipe("quickstart", [*LIMITS, *BATCH, *overrides])
    found = night.estimate(recipe, TokenSeconds(0.001, 0.05, 0.004), shares_prefixes, share)
    assert (found["steps"], found["episodes"], found["hours"]) == (steps, 36 * steps, hours)


def test_the_fixed_cost_of_a_pass_is_counted_once_and_noise_is_bounded():
    assert extrapolated(5, 9, (2, 6), 36) == 3 + 36
    assert extrapolated(7, 6, (2, 6), 36) > 6
    assert extrapolated(0.1, 6, (2, 6), 36) == 36


@pytest.mark.slow
def test_it_measures_a_model_of_which_there_is_only_the_configuration(random_models, tmp_path):
    config = json.loads((random_models["qwen3"] / "config.json").read_text()) | {"num_hidden_layers": 12}
    (tmp_path / "config.json").write_text(json.dumps(config | {"layer_types": ["full_attention"] * 12}))
    small = [f"model.name={tmp_path}", "model.max_length=256", "agent.parallel=4"]
    result = commands.localrl("plan", "quickstart", *small, "--measure")
    assert result.exit_code == 0
    assert result.stdout.count("GRPO plays 192 in") == 2, result.stdout


@pytest.mark.slow
def test_a_model_with_linear_attention_is_measured_on_the_plain_path(random_models):
    small = [f"model.name={random_models['qwen3_5_text']}", "model.max_length=64"]
    seconds, shares_prefixes = measure_speed(load_recipe("qwen3.5-9b-alfworld", small), 2)
    assert min(seconds) > 0
    assert not shares_prefixes


@pytest.mark.slow
def test_a_plan_that_cannot_measure_says_why_and_still_plans(random_models, tmp_path, monkeypatch):
    def crash(*arguments, **options):
        raise localrl.RunError("The process ended with status -11.")

    monkeypatch.setattr(night, "isolated", crash)
    shutil.copy(random_models["qwen3"] / "config.json", tmp_path)
    for options, cause in (({}, "--measure"), ({"measure": True}, "status -11"), ({"measure": False}, "turned off")):
        plan = localrl.plan("quickstart", [f"model.name={tmp_path}"], **options)
        assert plan["fits"]
        assert cause in plan["night"]["reason"]
