"""`python -m benchmarks.gpu`, on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.supervisor import CHECKS, accept

pytestmark = pytest.mark.slow


def unreliable(names, tiny, folder):
    """A worker whose checks end as they are named."""
    for name in names:
        if name == "raises":
            raise RuntimeError("CUDA error: an illegal memory access")
        if name == "crashes":
            os._exit(7)
        record = {"ok": name != "disagrees", "detail": "", "figures": {name: 1}}
        (folder / f"{name}.json").write_text(json.dumps(record))


def test_a_check_that_fails_in_any_way_hides_no_other(tmp_path):
    result = accept(["first", "raises", "crashes", "disagrees", "last"], True, tmp_path, unreliable)
    assert [check["ok"] for check in result["checks"]] == [True, False, False, False, True]
    assert "illegal memory access" in result["checks"][1]["detail"]
    assert "status 7" in result["checks"][2]["detail"]
    assert not result["ok"]
    assert {"first", "disagrees", "last"} <= result["figures"].keys()


def test_the_tiny_run_passes_with_no_hub_and_no_model_files(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--json"]
    variables = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, text=True)
    result = json.loads(ended.stdout)
    assert [(check["name"], check["ok"]) for check in result["checks"]] == [(name, True) for name in CHECKS], result
    assert (ended.returncode, result["ok"]) == (0, True)
    figures = result["figures"]
    assert all(figures["decode_tokens_per_second"].values())
    assert all(figures[name] for name in ("training_tokens_per_second", "speedup_over_trl", "memory_gib"))
