"""`pytest -m gpu`, on a machine with a GPU. They need no network, and have not yet run on one."""

import pytest

import localrl
from benchmarks.gpu.supervisor import CHECKS, accept
from localrl.commands.doctor.tiny import save_model
from localrl.models.policy import Policy
from localrl.preflight.backends import absence
from localrl.preflight.sharing import choose_paths
from localrl.recipe.model import ModelSettings
from localrl.runs.logs import read_metrics

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_the_fast_paths_pass(model, precision):
    policy = Policy(ModelSettings(name=str(model), precision=precision))
    choose_paths(policy, list(range(100, 125)))
    assert (policy.device.type, policy.sampler) == ("cuda", "shared")


@pytest.mark.parametrize("overrides", [[], ["model.precision=float16", "model.optimizer=adamw_8bit"]])
def test_a_smoke_run_trains(model, tmp_path, overrides):
    tiny = [f"model.name={model}", "model.max_length=2048", "agent.max_reply_tokens=32", "export.to=[merged,fp8]"]
    summary = localrl.run("quickstart", [*tiny, *overrides], tmp_path, smoke=True)
    losses = [row["loss"] for row in read_metrics(tmp_path / "metrics.jsonl") if row["stage"] == "sft"]
    assert losses[-1] <= losses[0]
    assert all(build["ok"] for build in summary["export"]["builds"])


def test_every_back_end_that_is_installed_passes_the_doctor():
    for name, entry in localrl.doctor()["backends"].items():
        assert entry["status"] == ("absent" if absence(name) else "ok"), entry


def test_the_checks_of_the_acceptance_run_pass_on_a_tiny_model(tmp_path):
    """They include the plan against the measured peak."""
    result = accept(list(CHECKS), True, tmp_path)
    assert result["ok"], result
