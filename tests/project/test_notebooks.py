"""Runs each notebook from top to bottom, with small settings after its own."""

import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
SMALL = ["sft.demonstrations=4", "grpo.steps=1", "grpo.tasks_per_step=1", "grpo.group_size=2", "eval.tasks.seen=1"]


def execute(name, folder, settings):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    (place,) = (index for index, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", []))
    notebook.cells.insert(place + 1, nbformat.v4.new_code_cell(settings))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}}).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output for output in outputs)
    reports = [page for output in outputs if (page := output.get("text/html", "")).startswith("<iframe")]
    assert ["before and after training" in page for page in reports] == [True] * (name != "export_to_ollama")
    said = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert said.partition("Ctrl-D ends.\n")[2], said  # The reply, which may be empty, and its newline.


def scored(run):
    return list(json.loads((run / "summary.json").read_text())["eval"])


def first_cell(name):
    return "".join(json.loads((FOLDER / f"{name}.ipynb").read_text())["cells"][1]["source"])


def test_every_notebook_has_a_test_a_picture_and_the_same_first_cell():
    paths = sorted(FOLDER.glob("*.ipynb"))
    assert [path.stem for path in paths] == ["agent_8b", "export_to_ollama", "own_agent", "quickstart", "your_own"]
    assert all('"image/png"' in path.read_text() for path in paths)
    cells = {tuple(line for line in first_cell(path.stem).split("\n") if "EXTRAS =" not in line) for path in paths}
    assert len(cells) == 1


@pytest.fixture
def colab(tmp_path, monkeypatch):
    """Runs the first cell in a stand-in for Colab that lacks localrl, and returns what pip was asked to install."""

    def install(source="", upload=None):
        modules = SimpleNamespace(drive=Mock(), files=SimpleNamespace(upload=lambda: upload))
        cell = first_cell("agent_8b").replace('SOURCE = ""', f"SOURCE = {source!r}")
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "google.colab", modules)
            patch.setattr(importlib.util, "find_spec", lambda name: None)
            patch.setattr(subprocess, "Popen", started := MagicMock())
            started.return_value.__enter__.return_value.returncode = 0
            exec(cell.replace("/content/drive", str(tmp_path)), {})
        return started.call_args.args[0]

    return install


def test_colab_installs_an_upload_finds_it_in_the_next_session_and_keeps_its_torch(colab, tmp_path):
    with pytest.raises(ValueError, match="Set SOURCE"):
        colab(upload={"notes.txt": b""})
    command = colab(upload={"localrl-0.1.0-py3-none-any (1).whl": b"wheel"})
    kept = tmp_path / "MyDrive/localrl/package/localrl-0.1.0-py3-none-any.whl"
    assert kept.read_bytes() == b"wheel"
    assert {f"localrl[alfworld] @ {kept.as_uri()}", f"torch=={importlib.metadata.version('torch')}"} <= set(command)
    assert colab() == command


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        (" https://example.org/me/localrl ", "git+https://example.org/me/localrl"),
        ("git+https://example.org/me/localrl@main", "git+https://example.org/me/localrl@main"),
        ("https://example.org/localrl.tar.gz?dl=1", "https://example.org/localrl.tar.gz?dl=1"),
        (str(FOLDER.parent), FOLDER.parent.resolve().as_uri()),
    ],
)
def test_colab_installs_from_what_is_typed(colab, typed, address):
    assert f"localrl[alfworld] @ {address}" in colab(typed)


def test_the_quickstart(apprentice, tmp_path):
    execute("quickstart", tmp_path, f"CHANGES += {[*SMALL, f'model.name={apprentice}', 'eval.tasks.unseen=1']}")
    assert scored(tmp_path / "runs/quickstart") == ["base", "sft", "grpo"]


def test_the_8b_agent(smol_shaped, few_games, tmp_path):
    changes = [*SMALL, f"model.name={smol_shaped}", f"env.data={few_games}", "env.validation_tasks=1", "env.workers=1"]
    execute("agent_8b", tmp_path, f"CHANGES += {[*changes, 'sft.demonstrations=1', 'agent.max_invalid=1']}")
    assert scored(tmp_path / "runs/qwen3-8b-t4") == scored(tmp_path / "runs/qwen3-8b-t4-smoke") != []


def test_your_own_environment_and_reward(apprentice, tmp_path):
    execute("your_own", tmp_path, f"CHANGES += {[*SMALL, f'model.name={apprentice}']}")
    assert '"halving"' in (tmp_path / "runs/guessing/metrics.jsonl").read_text()


def test_your_own_agent(smol_shaped, tmp_path):
    changes = [*SMALL[1:-1], f"model.name={smol_shaped}", "model.precision=float32", "sft.max_steps=2", "eval.tasks=1"]
    execute("own_agent", tmp_path, f"CHANGES += {changes}")
    assert scored(tmp_path / "runs/support-run") == ["base", "sft", "grpo"]


def test_the_export(family_export, tmp_path):
    shutil.copytree(family_export("chatml") / "adapter", tmp_path / "runs/quickstart")
    (tmp_path / "runs/quickstart/training.json").write_text('{"format": 1, "quantization": "none"}')  # As a run's has.
    execute("export_to_ollama", tmp_path, f"WORK = Path({str(tmp_path / 'work')!r})\nBUILDS = 'q8_0,ollama'")
    with zipfile.ZipFile(tmp_path / "runs/quickstart-ollama.zip") as archive:
        archive.extractall(tmp_path / "home")
    lines = (tmp_path / "home/ollama/Modelfile").read_text().splitlines()
    (source,) = (line.removeprefix("FROM ").strip('"') for line in lines if line.startswith("FROM "))
    assert (tmp_path / "home/ollama" / source).is_file()
