"""`pytest -m gpu`, on a machine with a GPU. These have not yet run on one."""

import pytest

import localrl
from benchmarks.plan_memory import measure
from localrl.models.policy import Policy
from localrl.preflight.backends import absence
from localrl.preflight.sharing import choose_paths
from localrl.recipe.model import ModelSettings
from localrl.runs.logs import read_metrics
from tests.support.models import SMOL

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_the_fast_paths_pass_on_a_real_model(precision):
    policy = Policy(ModelSettings(name=SMOL, precision=precision))
    choose_paths(policy, list(range(100, 125)))
    assert (policy.device.type, policy.sampler) == ("cuda", "shared")


@pytest.mark.parametrize("overrides", [[], ["model.precision=float16", "model.optimizer=adamw_8bit"]])
def test_a_smoke_run_trains(tmp_path, overrides):
    summary = localrl.run("quickstart", ["model.backend=transformers", *overrides], tmp_path, smoke=True)
    losses = [row["loss"] for row in read_metrics(tmp_path / "metrics.jsonl") if row["stage"] == "sft"]
    assert losses[-1] <= losses[0]
    assert all(build["ok"] for build in summary["export"]["builds"])


def test_every_back_end_that_is_installed_passes_the_doctor():
    for name, entry in localrl.doctor()["backends"].items():
        assert entry["status"] == ("absent" if absence(name) else "ok"), entry


def test_the_plan_covers_the_measured_peak():
    for row in measure(SMOL, [2048], []):
        assert row.measured <= 1.15 * row.planned + 2**26, row
