"""Runs each notebook from top to bottom, with small settings after its own."""

import json
import shutil
import zipfile
from pathlib import Path

from scripts.sync_notebooks import pointed_at, repository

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


def scored(run):
    return list(json.loads((run / "summary.json").read_text())["eval"])


def test_every_notebook_has_a_test_a_picture_and_the_one_address():
    paths = sorted(FOLDER.glob("*.ipynb"))
    assert [path.stem for path in paths] == ["agent_8b", "export_to_ollama", "quickstart", "your_own"]
    for path in paths:
        text = path.read_text()
        assert '"image/png"' in text
        assert pointed_at(repository(), text) == text
        moved = pointed_at("https://github.com/new/home", text)
        assert f"github/new/home/blob/main/notebooks/{path.name}" in moved
        assert repository().removeprefix("https://github.com/") not in moved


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


def test_the_export(family_export, tmp_path):
    shutil.copytree(family_export("chatml") / "adapter", tmp_path / "runs/quickstart")
    (tmp_path / "runs/quickstart/training.json").write_text('{"format": 1, "quantization": "none"}')  # As a run's has.
    execute("export_to_ollama", tmp_path, f"WORK = Path({str(tmp_path / 'work')!r})\nBUILDS = 'q8_0,ollama'")
    with zipfile.ZipFile(tmp_path / "runs/quickstart-ollama.zip") as archive:
        archive.extractall(tmp_path / "home")
    lines = (tmp_path / "home/ollama/Modelfile").read_text().splitlines()
    (source,) = (line.removeprefix("FROM ").strip('"') for line in lines if line.startswith("FROM "))
    assert (tmp_path / "home/ollama" / source).is_file()
