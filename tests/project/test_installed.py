"""localrl as a user gets it: installed from a wheel or from a git URL, and run far from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from zipfile import ZipFile

import pytest

from localrl.commands.doctor.tiny import save_model

ROOT = Path(__file__).parents[2]
BUNDLED = ("recipes", "reward_fns", "export")
SMALL = [
    "model.precision=float32",
    "agent.max_reply_tokens=32",
    "agent.max_invalid=1",
    "sft.demonstrations=4",
    "grpo.steps=1",
    "grpo.tasks_per_step=1",
    "grpo.group_size=2",
    "eval.tasks=1",
    "export.to=merged",
    "export.check_tokens=64",
    "export.enforce_kl=false",
]


def call(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed, so that what is tested need not have been."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("src", *BUNDLED):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    who = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "all"]):
        call("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (built,) = folder.glob("localrl-*.whl")
    return built


def installed(source, folder):
    """A new environment that borrows this one's libraries. Their `.pth` files, and so the checkout, are not read."""
    venv.create(folder, symlinks=True)
    call(sys.executable, "-m", "pip", "--python", folder, "install", "--no-deps", source, cwd=folder)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return own / "localrl"


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package_and_of_the_bundled_folders(repository, wheel):
    places = {repository / "src/localrl": "localrl"} | {repository / one: f"localrl/_bundled/{one}" for one in BUNDLED}
    wanted = {
        f"{place}/{path.relative_to(folder).as_posix()}"
        for folder, place in places.items()
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {"localrl/chat/tools_preamble.jinja", "localrl/_bundled/export/templates/card.md.jinja"} <= wanted
    with ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_outside_the_checkout(request, repository, tmp_path, source):
    origin = request.getfixturevalue("wheel") if source == "wheel" else f"git+{repository.as_uri()}"
    package, programs = installed(origin, tmp_path / "venv"), tmp_path / "venv/bin"
    (elsewhere := tmp_path / "elsewhere").mkdir()
    probe = "import json, sys, localrl; print(json.dumps([localrl.__file__, sys.path]))"
    imported, search_path = json.loads(call(programs / "python", "-c", probe, cwd=elsewhere))
    assert Path(imported).parent == package
    assert not {str(ROOT), str(ROOT / "src")} & set(search_path)

    save_model(tmp_path / "model")
    call(programs / "localrl", "run", "quickstart", f"model.name={tmp_path / 'model'}", *SMALL, cwd=elsewhere)
    run = elsewhere / "runs/quickstart"
    summary = json.loads((run / "summary.json").read_text())
    assert list(summary["eval"]) == ["base", "sft", "grpo"]
    assert [(build["name"], build["ok"]) for build in summary["export"]["builds"]] == [("merged", True)]
    *_, step = (
        row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if row["stage"] == "grpo"
    )
    assert {"success", "harness_cost"} <= step["rewards"].keys()
    assert "merged" in (run / "export/README.md").read_text()
