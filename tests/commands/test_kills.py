"""A run is killed, or its checkpoints are damaged, and it must end as if neither had happened."""

import json
import signal
from dataclasses import replace
from itertools import cycle, islice
from random import Random

import pytest

from localrl.files import digest
from localrl.runs.checkpoints import Checkpoints
from localrl.runs.logs import read_metrics
from tests.support.damage import DAMAGES, flip, lose, truncate
from tests.support.killing import STAGES, Moment, attempt

pytestmark = pytest.mark.slow

KILLS = 20


@pytest.fixture(scope="module")
def run(tiny_recipe, apprentice):
    """Every stage. Some steps fall between checkpoints, and SFT ends within an epoch."""
    distill = {"teacher": {"name": str(apprentice)}, "steps": 5, "tasks_per_step": 2, "test_tasks": 2}
    verifier = {"tasks": 8, "test_tasks": 2, "candidates": 4, "temperature": 2.0, "reasoning": False}
    overrides = [
        "sft.max_steps=7",
        f"distill={json.dumps(distill | {'checkpoint_every': 2})}",
        "env.validation_tasks=2",
        "grpo.validate_every=2",
        f"verifier={json.dumps(verifier | {'max_steps': 3, 'epochs': 3, 'accumulation': 1, 'checkpoint_every': 2})}",
        "eval.tasks=4",
        "export={to: [merged, fp8], check_tokens: 256, enforce_kl: false}",
    ]
    return lambda folder, moment=None: attempt(tiny_recipe, overrides, folder, moment)


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    whole = run(folder)
    assert whole.status == 0, whole.output
    assert any("grad_norm" in row for row in read_metrics(folder / "metrics.jsonl") if row["stage"] == "grpo")
    return whole, everything_in(folder)


def everything_in(folder):
    """Every file, hidden ones too, less what tells the time."""

    def timeless(text):
        return json.loads(text, object_hook=lambda one: {k: v for k, v in one.items() if k not in ("seconds", "stamp")})

    def content(path):
        if path.name == "metrics.jsonl":
            return [timeless(line) for line in path.read_text().splitlines()]
        if path.name in ("summary.json", "check.json"):
            return timeless(path.read_text())
        return digest(path) if path.is_file() and path.name != "report.html" else None

    return {str(path.relative_to(folder)): content(path) for path in folder.rglob("*") if path.name != ".lock"}


def random_moments(whole, count, seed):
    """The stages get equal shares. A stage's last write is left out, as what follows it may be the next stage."""
    rng, stages = Random(seed), list(islice(cycle(STAGES), count))
    writes = {stage: [index for index, one in enumerate(whole.writes) if one[0] == stage][:-1] for stage in STAGES}
    chosen = [index for stage in STAGES for index in rng.sample(writes[stage], stages.count(stage))]
    return [Moment(whole, index, int(10 ** rng.uniform(0, 5)) - 1) for index in sorted(chosen)]


def kill(run, folder, moment):
    killed = run(folder, moment)
    assert killed.status == -signal.SIGKILL, killed.output
    return killed


def assert_ends_as(expected, run, folder):
    last = run(folder)
    assert last.status == 0, last.output
    assert everything_in(folder) == expected
    return last


def test_a_run_killed_at_20_random_moments_ends_as_an_unbroken_one(run, unbroken, tmp_path):
    whole, expected = unbroken
    attempts = [kill(run, tmp_path / "run", moment) for moment in random_moments(whole, KILLS, seed=0)]
    assert len(attempts) == KILLS
    assert {one.killed_in for one in attempts} >= set(STAGES)
    attempts.append(assert_ends_as(expected, run, tmp_path / "run"))
    assert not any("damaged" in one.output for one in attempts)


def test_a_kill_as_a_stage_ends_adds_no_step_and_leaves_no_needless_checkpoint(run, unbroken, tmp_path):
    whole, expected = unbroken
    for write in (
        "rename sft/adapter",
        "rename sft/.removed-checkpoints",
        "delete distill/.removed-checkpoints",
        "rename grpo/adapter",
        "rename grpo/checkpoints/.removed-step-000003",
        "rename verifier/adapter",
        "rename export/harness",
    ):
        kill(run, tmp_path / "run", Moment(whole, whole.index(write)))
    assert_ends_as(expected, run, tmp_path / "run")


def test_a_damaged_checkpoint_falls_back_to_the_one_before_it_or_to_the_start(run, unbroken, tmp_path):
    (whole, expected), folder = unbroken, tmp_path / "run"
    for stage, harm in (("sft", flip), ("distill", truncate), ("grpo", lose)):
        end = whole.index(f"rename {stage}/adapter")
        # Deleting a damaged checkpoint must not pass for the tidying that follows.
        at_the_end = Moment(replace(whole, writes=whole.writes[: end + 1]), end)
        checkpoints = Checkpoints(folder / stage / "checkpoints")
        kill(run, folder, at_the_end)
        for step, other in zip(checkpoints.steps(), cycle(DAMAGES)):
            other(checkpoints.path(step) / "optimizer.pt")
        assert "No checkpoint is whole, so the stage starts again." in kill(run, folder, at_the_end).output

        before, newest = checkpoints.steps()[-2:]
        harm(checkpoints.path(newest) / "adapter_model.safetensors")
        resumed = kill(run, folder, at_the_end)
        assert f"warning: {checkpoints.path(newest)} is damaged: adapter_model.safetensors" in resumed.output
        assert f"Going back to step {before}." in resumed.output
        assert (stage, f"rename {stage}/checkpoints/step-{before:06d}") not in resumed.writes
    assert_ends_as(expected, run, folder)
