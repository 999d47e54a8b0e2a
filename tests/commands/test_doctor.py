import json
from importlib.util import find_spec
from unittest.mock import Mock

import pytest
import torch

from localrl import RunError
from localrl.commands.doctor import report
from localrl.export.converter import find_converter
from tests.support.commands import localrl


@pytest.mark.slow
def test_every_back_end_that_is_present_goes_through_every_stage_offline(tmp_path, monkeypatch):
    find_converter(None)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.chdir(tmp_path)
    result = localrl("doctor", "--json")
    found = json.loads(result.stdout)
    statuses = {name: entry["status"] for name, entry in found["backends"].items()}
    assert statuses == {
        "transformers": "ok",
        "unsloth": "ok" if find_spec("unsloth") else "absent",
        "vllm": "absent",
    }, found
    assert all(text in found["backends"]["transformers"]["detail"] for text in ("GRPO", "fp8", "q8_0"))
    assert (result.exit_code, found["machine"]["card"]) == (0, "none")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_failure_is_printed_with_the_rest_and_sets_the_status(monkeypatch):
    def crash(*arguments, **options):
        raise RunError("The process ended with status -11.")

    monkeypatch.setattr(report, "isolated", crash)
    result = localrl("doctor")
    assert result.exit_code == 1
    assert all(text in result.stdout for text in ("failed: The process ended with status -11", "torch 2.", "GB free"))


@pytest.mark.parametrize(
    ("driver", "cuda", "visible", "status", "said"),
    [
        (True, "13.0", None, 1, "driver is too old"),
        (True, None, None, 1, "CPU build"),
        (True, "13.0", "", 0, "none"),
        (False, "13.0", None, 0, "no NVIDIA driver"),
    ],
)
def test_a_gpu_that_torch_cannot_see_is_a_failure(tmp_path, monkeypatch, driver, cuda, visible, status, said):
    (tmp_path / "nvidia-smi").touch(0o755 if driver else 0o644)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("The driver is too old.")))
    monkeypatch.setattr(report, "isolated", lambda *arguments, **options: "every stage")
    result = localrl("doctor")
    assert result.exit_code == status
    assert said in result.stdout
