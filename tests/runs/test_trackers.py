import json
import socket

import pytest

import localrl
from localrl.recipe.schema import TrackerSettings
from localrl.runs import trackers
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_metrics


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Weights & Biases then writes to a file what it would send."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def in_tensorboard(run, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard" / name.partition("/")[0])).Reload()
    return [(event.step, pytest.approx(event.value)) for event in events.Scalars(name)]


def test_both_get_every_step_and_the_scores(tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "private-host")
    overrides = ["sft.max_steps=2", "grpo.steps=2", "eval.tasks=2", "trackers={tensorboard: true, wandb: trial}"]
    summary = localrl.run(tiny_recipe, overrides, run := tmp_path / "run")
    rows = read_metrics(run / "metrics.jsonl")
    losses = [(row["step"], row["loss"]) for row in rows if row["stage"] == "sft"]
    rewards = [(row["step"], row["rewards"]["success"]) for row in rows if row["stage"] == "grpo"]
    success = summary["eval"]["grpo"]["success"]
    assert (len(losses), len(rewards)) == (2, 2)
    assert in_tensorboard(run, "sft/loss") == losses
    assert in_tensorboard(run, "grpo/rewards/success") == rewards
    assert in_tensorboard(run, "eval/grpo/seen/success") == [(0, success)]

    (sent,) = (path.read_bytes() for path in run.glob("wandb/offline-run-*/run-*.wandb"))
    for expected in ("trial", "sft/loss", json.dumps(losses[-1][1]), "grpo/step", "eval/grpo/seen/success"):
        assert expected.encode() in sent
    assert [word for word in (b"House", b"private-host", bytes(tmp_path), b"memory_percent") if word in sent] == []


@pytest.mark.slow
def test_a_resumed_run_replaces_its_repeated_steps_and_keeps_its_id(tmp_path):
    folder, settings = RunFolder(tmp_path), TrackerSettings(tensorboard=True, wandb="trial")
    for resumed_at, steps in ((0, {1: 0.9, 2: 0.8, 3: 0.7}), (1, {2: 0.5})):
        with folder.trackers.opened(settings):
            log = folder.log("sft", resumed_at)
            for step, loss in steps.items():
                log.append(step, {"loss": loss})
    assert in_tensorboard(tmp_path, "sft/loss") == [(1, 0.9), (2, 0.5)]
    assert len({path.name for path in tmp_path.glob("wandb/offline-run-*/run-*.wandb")}) == 1


def test_a_tracker_that_fails_costs_no_step(tmp_path, capsys):
    (tmp_path / "tensorboard").write_text("It is no folder.")
    folder = RunFolder(tmp_path)
    with folder.trackers.opened(TrackerSettings(tensorboard=True)):
        log = folder.log("sft", 0)
        for step in (1, 2):
            log.append(step, {"loss": 1.0})
    assert len(read_metrics(folder.metrics)) == 2
    assert capsys.readouterr().err.count("TensorBoard failed") == 1


def test_one_that_cannot_start_is_named_before_any_work(tiny_recipe, tmp_path, monkeypatch):
    with pytest.raises(localrl.InputError, match=r"trackers\.wandb: Invalid project name"):
        localrl.run(tiny_recipe, ["trackers.wandb=a/b"], tmp_path / "run")
    assert not (tmp_path / "run/episodes").exists()
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(localrl.InputError, match=r"pip install '\.\[tensorboard\]'"):
        localrl.run(tiny_recipe, ["trackers.tensorboard=true"], tmp_path / "other")
    assert not (tmp_path / "other").exists()
