"""What keeps a long run within its time, and stops one that has gone wrong."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localrl
from localrl.envs.household.env import Household
from localrl.recipe.environments import HouseholdSettings
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import load_recipe
from localrl.recipe.smoke import smoke_recipe
from localrl.runs.logs import read_metrics
from localrl.sampling.shared import SharedSampler
from localrl.train.grpo import monitors as clock
from localrl.train.grpo.monitors import require_agreement
from tests.support.commands import in_new_process
from tests.support.grpo_runs import from_sft, grpo_steps, weights
from tests.support.servers import mock_server
from tests.support.validation import script_validation


def test_the_clock_estimates_and_ends_before_the_limit(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(clock, "monotonic", lambda: now[0])
    timer, done = clock.TimeLimit(GrpoSettings(steps=100, max_hours=1), done=1, seconds=700), 1
    while timer.allows_another(done):
        now[0] += 700
        timer.estimate(done := done + 1)
    assert done == 5
    assert "the other 97 will take about 18.9 h. grpo.max_hours will stop it near step 5" in capsys.readouterr().err


def test_a_run_out_of_time_goes_on_to_its_next_stage_and_can_be_given_more(tiny_recipe, tiny_run, tmp_path):
    summary = localrl.run(tiny_recipe, ["grpo.max_hours=1e-9"], tmp_path)
    assert (summary["grpo"]["steps"], list(summary["eval"])) == (1, ["base", "sft", "grpo"])
    assert localrl.run(tiny_recipe, ["grpo.max_hours=1e-9"], tmp_path)["grpo"]["steps"] == 1
    assert (
        localrl.run(tiny_recipe, ["grpo.max_hours=1"], tmp_path)["eval"]["grpo"]
        == (json.loads((tiny_run / "summary.json").read_text())["eval"]["grpo"])
    )
    assert weights(tmp_path) == weights(tiny_run)


def test_the_step_that_validates_best_is_kept_across_a_restart(tiny_recipe, tiny_run, tmp_path, monkeypatch):
    overrides = [*from_sft(tiny_run), "eval=null", "env.validation_tasks=2", "grpo.schedule=constant"]
    localrl.run(tiny_recipe, [*overrides, "grpo.steps=2"], tmp_path / "two")
    script_validation(monkeypatch, 0.1, 0.3, 0.9, KeyboardInterrupt, 0.5, 0.2)
    with pytest.raises(KeyboardInterrupt):
        localrl.run(tiny_recipe, [*overrides, "grpo.validate_every=1"], tmp_path / "four")
    summary = localrl.run(tiny_recipe, [*overrides, "grpo.validate_every=1"], tmp_path / "four")
    assert summary["grpo"] == {"steps": 4, "kept_step": 2}
    assert weights(tmp_path / "four") == weights(tmp_path / "two")
    rows = read_metrics(tmp_path / "four/metrics.jsonl")
    assert [row["step"] for row in rows if row["stage"] == "validation"] == [0, 1, 2, 3, 4]


def test_validation_tasks_are_neither_trained_nor_evaluated_on():
    env = Household(HouseholdSettings(name="household", validation_tasks=9))
    splits = [set(env.tasks(split)) for split in ("validation", "train", "seen", "unseen")]
    assert len(splits[0]) == 9
    assert not any(one & other for one, other in itertools.combinations(splits, 2))


def test_a_sampler_that_drifts_stops_the_run_before_the_step_is_saved(tiny_recipe, tiny_run, tmp_path, monkeypatch):
    sample = SharedSampler.advance

    def drifting(*arguments):
        samples = sample(*arguments)
        for one in filter(None, samples) if (tmp_path / "grpo/checkpoints/step-000002").exists() else ():
            one.logprobs = [logprob - 0.05 for logprob in one.logprobs]
        return samples

    monkeypatch.setattr(SharedSampler, "advance", drifting)
    overrides = [*from_sft(tiny_run), "eval=null"]
    with pytest.raises(localrl.RunError, match=r"differ by 0\.05 a token"):
        localrl.run(tiny_recipe, overrides, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("grpo/checkpoints/step-*")) == ["step-000001", "step-000002"]
    localrl.run(tiny_recipe, [*overrides, "model.backend=transformers", "model.share_prefixes=false"], tmp_path)
    assert [step["sampler_gap"] < 1e-4 for step in grpo_steps(tmp_path)] == [True] * 4


@given(st.lists(st.floats(0.005, 0.024), min_size=3, max_size=20))
def test_a_steady_gap_or_one_spike_is_rounding_but_growth_is_not(gaps):
    require_agreement([*gaps, 0.2], 0.25, None)
    require_agreement([*gaps, 0.2, 0.2, 0.2], 0.25, 0.21)
    with pytest.raises(localrl.RunError, match="drifted apart"):
        require_agreement([*gaps, 0.2, 0.2, 0.2], 0.25, None)


def test_the_8_bit_optimizer_trains_and_resumes_exactly(tiny_recipe, tmp_path):
    overrides = ["model.optimizer=adamw_8bit", "model.lora_rank=64", "eval=null", "grpo.steps=2", "sft.max_steps=2"]
    localrl.run(tiny_recipe, overrides, tmp_path / "whole")
    localrl.run(tiny_recipe, [*overrides, "grpo.max_hours=1e-9"], tmp_path / "parts")
    first = weights(tmp_path / "parts")
    localrl.run(tiny_recipe, overrides, tmp_path / "parts")
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole") != first


def test_a_smoke_run_keeps_the_model_publishes_nothing_and_has_its_own_folder(
    tiny_recipe, tmp_path, monkeypatch, capsys
):
    recipe = load_recipe("qwen3-8b-alfworld", ["export.hub_repo=me/agent", "export.ollama_name=agent"])
    small = smoke_recipe(recipe)
    assert (small.model, small.export.to) == (recipe.model, recipe.export.to)
    assert (small.export.hub_repo, small.export.ollama_name, small.grpo.steps) == (None, None, 2)
    monkeypatch.chdir(tmp_path)
    assert localrl.run(tiny_recipe, smoke=True)["path"] == "runs/tiny-smoke"
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["tiny-smoke"]
    localrl.run(tiny_recipe, smoke=True)
    assert capsys.readouterr().err.count("An earlier smoke run had done sft and grpo") == 1


@pytest.mark.slow
def test_a_gated_model_is_told_how_to_log_in(tmp_path):
    with mock_server(lambda path, body: (401, {}, {"X-Error-Code": "GatedRepo"})) as address:
        prelude = f"import os; os.environ.update(HF_ENDPOINT={address!r}, HF_HOME={str(tmp_path)!r}, HF_TOKEN='')"
        result = in_new_process("plan", "llama3.1-8b-alfworld", prelude=prelude)
    assert result.returncode == 2
    assert "is gated" in result.stderr
    assert "hf auth login" in result.stderr
