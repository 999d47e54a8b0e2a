"""Rollouts that overlap updates, and updates in several processes."""

import math
import subprocess
import sys
import threading
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

import localrl
from localrl.envs.household.world import House
from localrl.export.ollama.server import free_port
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import load_recipe
from localrl.rollout.agents.model import ModelAgent
from localrl.runs.logs import read_episodes
from localrl.runtime.loading import Runtime
from localrl.sampling.policy_sampler import PolicySampler
from localrl.train.grpo import rollouts
from localrl.train.grpo.loss import staleness_weight
from localrl.train.grpo.update import Updater
from tests.support.commands import in_new_process
from tests.support.groups import branching_groups
from tests.support.grpo_runs import from_sft, grpo_steps
from tests.support.models import gradient, relative_error, tuned_policy
from tests.support.sabotage import KILL, SABOTAGE
from tests.support.turns import TakingTurns


def adapter(run):
    return torch.cat(
        [weight.flatten() for weight in load_file(run / "grpo/adapter/adapter_model.safetensors").values()]
    )


def lags_by_episode(run):
    return [
        {step["step"] - 1 - version for tokens in episode.tokens() for version in tokens.versions}
        for step in grpo_steps(run)
        for episode in read_episodes(run / f"episodes/grpo-{step['step']:06d}.jsonl")
    ]


def test_the_staleness_weight_at_its_boundaries():
    weights = staleness_weight(torch.tensor([0.0, 2, 3, 5, 6, 99]), fresh=2, oldest=5, decay=0.5)
    assert weights.tolist() == pytest.approx([1, 1, math.exp(-0.5), math.exp(-1.5), 0, 0])
    assert staleness_weight(torch.tensor([0.0, 1]), fresh=0, oldest=0, decay=0.5).tolist() == [1, 0]


@pytest.mark.slow
def test_each_token_is_weighted_by_its_own_age(random_models):
    policy = tuned_policy(random_models["llama"])
    groups, updater = branching_groups(policy), Updater(policy, GrpoSettings(asynchronous={}))

    def gradient_at(lag_of):
        for tokens in (tokens for group in groups for episode in group for tokens in episode.tokens()):
            tokens.versions = [9 - lag_of(place) for place in range(len(tokens.reply))]
        updater.accumulate(groups, step=10)
        return gradient(policy)

    Updater(policy, GrpoSettings()).accumulate(groups)
    synchronous = gradient(policy)
    assert torch.equal(gradient_at(lambda place: 0), synchronous)
    first, rest = gradient_at(lambda place: 5 * bool(place)), gradient_at(lambda place: 5 * (not place))
    assert relative_error(first + rest, synchronous) < 1e-4
    assert relative_error(gradient_at(lambda place: 3 * bool(place)), first + math.exp(-1) * rest) < 1e-4


def test_with_no_lag_the_loop_trains_the_synchronous_adapter(tiny_recipe, tiny_run, tmp_path):
    for name, setting in (("in turn", "null"), ("threaded", "{ahead: 0}")):
        localrl.run(tiny_recipe, [*from_sft(tiny_run), "eval=null", f"grpo.asynchronous={setting}"], tmp_path / name)
    ours, theirs = (grpo_steps(tmp_path / name) for name in ("threaded", "in turn"))
    assert [step["grad_norm"] for step in ours] == pytest.approx([step["grad_norm"] for step in theirs], rel=1e-3)
    assert relative_error(adapter(tmp_path / "threaded"), adapter(tmp_path / "in turn")) < 1e-3


def test_with_lag_it_learns_and_updates_reach_episodes_under_way(tiny_recipe, tiny_run, tmp_path, monkeypatch):
    """Left to the machine's timing, every update can fall between episodes, and no two runs sample alike."""
    monkeypatch.setattr(rollouts, "_Background", TakingTurns)
    overrides = [*from_sft(tiny_run), "eval=null", "grpo.steps=32", "grpo.tasks_per_step=6", "grpo.kl=0"]
    overrides += ["grpo.rewards={success: {}, harness_cost: {price: 0.15}}", "grpo.learning_rate=2e-3"]
    overrides += ["grpo.schedule=constant", "grpo.asynchronous.ahead=2"]
    localrl.run(tiny_recipe, overrides, tmp_path)
    steps, lags = grpo_steps(tmp_path), lags_by_episode(tmp_path)
    assert fmean(step["reward"] for step in steps[-8:]) > fmean(step["reward"] for step in steps[:8]) + 0.1
    assert set().union(*lags) == {0, 1, 2}
    assert any(len(of_one_episode) > 1 for of_one_episode in lags)


def test_running_freely_it_keeps_within_its_lag_and_resumes_after_a_kill(tiny_recipe, tiny_run, tmp_path):
    overrides = [*from_sft(tiny_run), "eval=null", "grpo.steps=12", "grpo.asynchronous.ahead=2"]
    prelude = SABOTAGE.format(where=".partial-step-000005", how=KILL)
    assert in_new_process("run", tiny_recipe, *overrides, "--out", tmp_path, prelude=prelude).returncode == -9
    localrl.run(tiny_recipe, overrides, tmp_path)
    assert [step["step"] for step in grpo_steps(tmp_path)] == list(range(1, 13))
    assert {0, 1} <= set().union(*lags_by_episode(tmp_path)) <= {0, 1, 2}


def test_a_failure_in_the_rollout_thread_stops_the_run(tiny_recipe, tmp_path, monkeypatch):
    def broken(session, action):
        raise localrl.RunError("The house fell down.")

    monkeypatch.setattr(House, "step", broken)
    with pytest.raises(localrl.RunError, match="fell down"):
        localrl.run(tiny_recipe, ["sft=null", "eval=null", "grpo.asynchronous={}"], tmp_path)
    with pytest.raises(localrl.InputError, match="cannot sample while it trains"):
        load_recipe(tiny_recipe, ["model.backend=vllm", "grpo.asynchronous={}"])


def test_no_rollout_waits_for_a_slow_environment(tiny_recipe, monkeypatch):
    """One session answers only once all the other episodes have ended."""
    runtime = Runtime(load_recipe(tiny_recipe, ["agent.wait_for_games=false"]))
    step, others_ended, slow, ended = House.step, threading.Event(), [], []

    def stalling(session, action):
        slow.append(session)
        assert session is not slow[0] or others_ended.wait(120)
        return step(session, action)

    def count(episode):
        ended.append(episode)
        if len(ended) == 3:
            others_ended.set()

    monkeypatch.setattr(House, "step", stalling)
    jobs = [(task, 0) for task in runtime.engine.spec.env.tasks("train")[:4]]
    runtime.engine.play(
        jobs,
        ModelAgent(
            PolicySampler(runtime.policy), runtime.chat, runtime.recipe.agent, runtime.recipe.model.max_length, 1.0
        ),
        runtime.experience,
        count,
    )
    assert len(ended) == 4


def test_two_processes_under_accelerate_give_the_gradient_of_one(tiny_recipe, tiny_run, tmp_path):
    """`tiny_run` is the same recipe in one process, SFT and KL included. Each process says if it had work."""
    (tmp_path / "main.py").write_text(
        "import os, sys\nfrom localrl.cli.main import app\nfrom localrl.train.grpo import gradient\n"
        "rank, backward = os.environ['RANK'], gradient.Objective.backward\n"
        "def counted(self, share, scale):\n"
        "    print('share', rank, bool(share), file=sys.stderr)\n"
        "    return backward(self, share, scale)\n"
        "gradient.Objective.backward = counted\napp()\n"
    )
    launch = [
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_port",
        str(free_port()),
        "--main_process_ip",
        "127.0.0.1",
    ]
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch, tmp_path / "main.py"]
    result = subprocess.run(
        [*command, "run", tiny_recipe, "eval=null", "--out", tmp_path / "run"],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    assert "share 0 True" in result.stderr and "share 1 True" in result.stderr
    for two, one in zip(grpo_steps(tmp_path / "run"), grpo_steps(tiny_run), strict=True):
        assert two["trained_tokens"] == one["trained_tokens"]
        assert (two["grad_norm"], two["kl"]) == pytest.approx((one["grad_norm"], one["kl"]), rel=1e-3, abs=1e-7)
    start = load_file(tiny_run / "sft/adapter/adapter_model.safetensors")
    before = torch.cat([weight.flatten() for weight in start.values()])
    assert relative_error(adapter(tmp_path / "run") - before, adapter(tiny_run) - before) < 1e-2
