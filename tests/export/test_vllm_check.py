"""The check in vLLM, against a package of that name that fails as vLLM's engine does."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from localrl.export.check.in_vllm import check_in_vllm
from localrl.export.check.result import CheckResult

FAILING = """
print("(EngineCore pid=7) ERROR 01-02 [core.py:9] ValueError: No available memory for the cache blocks.")
raise RuntimeError("Engine core initialization failed. See root cause above.")
"""


@pytest.mark.slow
def test_an_engine_that_does_not_start_leaves_its_cause_and_its_log(tmp_path, monkeypatch, capsys):
    (tmp_path / "vllm.py").write_text(FAILING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = CheckResult("transformers")
    check_in_vllm(tmp_path, SimpleNamespace(probes=SimpleNamespace(rows=[[1, 2]], places=[[1]])), 0.25, result)
    assert "No available memory for the cache blocks" in result.notes[0]
    assert (result.ok, result.runtime) == (True, "transformers")
    assert "Traceback" in Path(re.search(r"output is in (.*)", capsys.readouterr().err)[1]).read_text()
