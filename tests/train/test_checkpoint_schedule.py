"""When checkpoints are saved, by a clock of the tests' own."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch

import localrl
from localrl.recipe.model import ModelSettings
from localrl.runs.checkpoints import Checkpoints
from localrl.train import loop
from localrl.train.loop import CheckpointSchedule

T4_WEIGHTS = 43_646_976
"""Of Qwen3-8B's adapter at rank 16."""


@pytest.mark.parametrize(
    ("weights", "every", "saved"),
    [(T4_WEIGHTS, None, [8, 10, 18, 20]), (T4_WEIGHTS, 7, [7, 10, 14, 20]), (10**6, None, [5, 10, 15, 20])],
)
def test_large_checkpoints_go_by_the_clock_unless_steps_are_named(monkeypatch, weights, every, saved):
    """A step takes two minutes, and every tenth is validated."""
    step, settings = 0, ModelSettings(name="any", optimizer="adamw_8bit")
    monkeypatch.setattr(loop, "monotonic", lambda: 120 * step)
    policy = SimpleNamespace(parameters=lambda: {"a": torch.empty(weights, device="meta")}, settings=settings)
    schedule, found = CheckpointSchedule(policy, every, usual=5), []
    for step in range(1, 21):
        found += [step] * schedule.is_due(step, needed=step % 10 == 0)
    assert found == saved


def test_sft_and_grpo_follow_the_clock_and_save_their_last_step(tiny_recipe, tmp_path, monkeypatch):
    def sealed(path):
        saved.append(path.name.rpartition("-")[2].lstrip("0"))

    saved, clock = [], count(step=8 * 60)
    monkeypatch.setattr(loop, "_LARGE_BYTES", 0)
    monkeypatch.setattr(loop, "monotonic", lambda: next(clock))
    monkeypatch.setattr("localrl.runs.checkpoints._seal", sealed)
    monkeypatch.setattr(Checkpoints, "damage", lambda self, step: None)
    sft = ["sft.checkpoint_every=null", "sft.demonstrations=8", "sft.epochs=5", "env.validation_tasks=1"]
    localrl.run(tiny_recipe, [*sft, "grpo.steps=3", "grpo.tasks_per_step=1", "eval=null"], tmp_path)
    assert saved == ["2", "4", "5", "2", "3"]
