"""The one rule for writing: localrl replaces only what it wrote and nobody has edited since."""

import json
import os
import resource
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import typer
from filelock import FileLock
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

import localrl
from localrl import console
from localrl.cli.failures import explained
from localrl.files import claimed, created
from tests.support import commands
from tests.support.serving import said, scripted, served

ROW = json.dumps({"messages": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good day."}]})
OWN_FILES = {
    "in.jsonl": ROW,
    "page.html": "<title>Mine</title>",
    "raw/one.jsonl": ROW,
    "raw/recipe.yaml": "mine: true",
    "raw/report.html": "Mine.",
    "raw/README.md": "Mine.",
    "raw/merged/config.json": "Mine.",
    "marks/run.json": '{"format": 1, "distance": 5}',
    "marks/comparison.json": '{"a": 1}',
    "marks/improve.json": "Not JSON.",
    "marks/check.json": "[]",
    "marks/summary.json": "Mine.",
    "hidden/.lock": "Mine.",
    "dotted/.env": "Mine.",
    "half/reward_fns/success.py": "Mine.",
    "project/.localrl/.gitignore": "Mine.",
    "project/.localrl/experience/notes.md": "Mine.\n",
}
OWN_LINKS = {
    "to-raw": "raw",
    "to-deep": "raw/merged",
    "to-empty": "empty",
    "to-page.html": "page.html",
    "to-in.jsonl": "in.jsonl",
    "dangling.html": "gone/page.html",
    "loop": "loop",
}
PLACES = sorted(
    {*OWN_FILES, *OWN_LINKS, *(str(Path(name).parent) for name in OWN_FILES), "empty", "new", "new.html", "x" * 300}
)
DETOURS = ["", "new/../", "new/newer/../../", "raw/../", "to-deep/../../", "to-deep/../", "in.jsonl/../", "loop/../"]
ENDINGS = ["", "", "", "/.", "/x", "/x.html", "/new/..", "/report.html"]
OUTS = st.builds(lambda *parts: "".join(parts), *map(st.sampled_from, (DETOURS, PLACES, ENDINGS)))


def plant(root):
    for name, text in OWN_FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "empty").mkdir()
    for name, target in OWN_LINKS.items():
        (root / name).symlink_to(target)


def assert_as_planted(root):
    assert {name: (root / name).read_text() for name in OWN_FILES} == OWN_FILES
    assert {name: str((root / name).readlink()) for name in OWN_LINKS} == OWN_LINKS
    assert (root / "empty").is_dir()


@pytest.fixture(scope="module")
def writers(tiny_recipe, tiny_run, tmp_path_factory):
    """By command, a function of where to write. Each does as little as it can."""
    logs, little = tmp_path_factory.mktemp("logs"), ["sft=null", "grpo=null", "eval.tasks={seen: 1}", "env.max_steps=1"]

    def serve(**places):
        with served(endpoint, **places) as server:
            reply = server.client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi."}])
            if "log" in places:
                server.client.post("/feedback", cast_to=object, body={"id": reply.id, "score": 1})

    with scripted(lambda request: said("go sofa")) as (endpoint, _):
        serve(log=logs)
        yield {
            "init": lambda out: localrl.init("quickstart", out),
            "data convert": lambda out: localrl.convert_data("in.jsonl", out),
            "data gate": lambda out: localrl.gate_data("in.jsonl", out),
            "data router": lambda out: localrl.fit_router(logs, out),
            "report": lambda out: localrl.write_report(tiny_run, out),
            "run": lambda out: localrl.run(tiny_recipe, little, out),
            "eval": lambda out: localrl.evaluate(endpoint, little[2:], recipe=tiny_recipe, out=out),
            "export": lambda out: localrl.export_model(tiny_run, ["export.to=merged", "export.check=false"], out),
            "improve": lambda out: localrl.improve_model(tiny_recipe, [*little, "improve={tasks: 1}"], out),
            "serve --log": lambda out: serve(log=Path(out)),
            "serve --workspace": lambda out: serve(workspace=Path(out)),
        }


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        *("init", "data convert", "data gate", "data router", "report", "run", "eval", "export", "improve"),
        *("serve --log", "serve --workspace"),
    ],
)
def test_no_command_changes_or_loses_a_file_of_the_users(writers, tmp_path, command):
    """Each either writes or is refused with a message."""
    written = []

    @settings(max_examples=20, phases=[Phase.explicit, Phase.generate], suppress_health_check=list(HealthCheck))
    @given(OUTS)
    @example("new/../raw")
    @example("new/../in.jsonl")
    @example("new/../page.html")
    @example("in.jsonl/x")
    @example("marks")
    @example("hidden")
    @example("project")
    @example("new/../new.html")
    def point_at(out):
        root = Path(tempfile.mkdtemp(dir=tmp_path), "home")
        plant(root)
        with chdir(root):
            try:
                writers[command](out)
                written.append(out)
            except localrl.InputError as error:
                assert Path(out).parts[:1] == () or Path(out).parts[0] in str(error)
        assert_as_planted(root)

    point_at()
    assert written


@pytest.mark.parametrize(
    ("command", "out", "cause"),
    [
        ("data gate", "new/../raw", "already exists"),
        ("data convert", "new/../in.jsonl", "already exists"),
        ("data convert", "in.jsonl/x", "in.jsonl is not a folder"),
        ("data gate", "dangling.html", "leads nowhere"),
        ("init", "new/../raw", "already exists"),
        ("run", "marks", "no run folder"),
        ("eval", "marks", "no comparison folder"),
        ("report", "to-page.html", "not a page of localrl's"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_no_trace(writers, tmp_path, monkeypatch, command, out, cause):
    plant(tmp_path)
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(localrl.InputError, match=cause):
        writers[command](out)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_second_writer_is_told_and_a_file_that_appears_meanwhile_stays(writers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text(ROW)
    with pytest.raises(localrl.InputError, match="already exists"), created(Path("out")) as partial:
        partial.write_text("The first writer's.")
        for command in ("data convert", "data gate", "data router"):
            with pytest.raises(localrl.InputError, match="Another command is writing"):
                writers[command]("out")
        assert partial.read_text() == "The first writer's."
        Path("out").write_text("Mine.")
    assert (Path("out").read_text(), sorted(os.listdir())) == ("Mine.", ["in.jsonl", "out"])  # noqa: PTH208


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.mark.slow
def test_a_page_is_written_again_until_it_is_edited(run, tmp_path):
    for _ in range(2):
        page = localrl.write_report(run, tmp_path / "page.html").path
        localrl.write_report(run)
    assert list(run.glob("*.html")) == [run / "report.html"]
    edited = page.read_text().replace("<main>", "<main>My remark.")
    for path in (page, run / "report.html"):
        path.write_text(edited)
    with pytest.raises(localrl.InputError, match="has been edited"):
        localrl.write_report(run, page)
    assert "My remark" not in localrl.write_report(run).path.read_text()
    assert page.read_text() == (run / "report.edited.html").read_text() == edited


def export(run, *overrides):
    result = commands.localrl("export", run, *overrides)
    assert result.exit_code == 0, result.stderr
    return result.stderr


@pytest.mark.slow
def test_files_added_to_an_export_stay_and_edited_ones_are_kept(run):
    folder = run / "export"
    export(run, "--to", "merged")
    mine = {
        name: f"My {name}" for name in ("merged/notes.txt", "merged/.deep/er", "harness/x", "harness/experience.md")
    }
    for name, text in mine.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "merged/link").symlink_to("notes.txt")
    again = export(run, "--to", "merged,fp8")
    assert ("Checking merged" in again, (folder / "fp8/notes.txt").exists()) == (True, False)

    for text in ("First.", "Second."):
        (folder / "merged/config.json").write_text(text)
        export(run, "--to", "merged,fp8", "export.merge_base=dequantized")
    assert {name: (folder / name).read_text() for name in mine} == mine
    assert (folder / "merged/link").readlink() == Path("notes.txt")
    assert not (folder / "fp8/notes.txt").exists()
    kept = {path.name: path.read_text() for path in folder.glob("*.edited*")}
    assert kept == {"config.edited.json": "First.", "config.edited-2.json": "Second."}

    export(run, "--to", "merged", "env=null", "eval=null")
    assert [path.name for path in (folder / "harness").iterdir()] == ["x"]
    assert (folder / "experience.edited.md").read_text() == mine["harness/experience.md"]


@pytest.mark.slow
def test_an_edited_harness_file_makes_way_for_new_content(run):
    export(run, "--to", "merged")
    (path := run / "export/harness/recipe.yaml").write_text("mine: true")
    export(run, "harness.results=1")
    assert ("results: 1" in path.read_text(), (run / "export/recipe.edited.yaml").read_text()) == (True, "mine: true")


@pytest.mark.slow
def test_a_rebuild_with_a_file_added_is_checked_as_it_will_be_loaded(run):
    export(run, "--to", "merged")
    (run / "export/merged/model.safetensors").write_text("Loaded in place of the shards.")
    result = commands.localrl("export", run, "export.merge_base=dequantized")
    assert (result.exit_code, "cannot load" in result.stderr) == (1, True)


@pytest.mark.slow
def test_an_untouched_build_of_the_first_release_is_replaced_with_nothing_set_aside(run):
    export(run, "--to", "merged")
    manifest = json.loads((path := run / "export/check.json").read_text())
    path.write_text(json.dumps({"format": 1, "builds": manifest["builds"]}))
    export(run, "export.merge_base=original", "export.check=false")
    assert list((run / "export").glob("*.edited*")) == []


@pytest.mark.slow
def test_a_run_waits_for_an_export_that_holds_its_folder(run, monkeypatch):
    (run / "export").mkdir()
    lock, say = FileLock(run / "export/.lock"), console.say
    with lock:
        assert "Another export" in commands.localrl("export", run, "--to", "merged").stderr
        monkeypatch.setattr(console, "say", lambda text: lock.release() if "Waiting" in text else say(text))
        summary = localrl.run(run / "recipe.yaml", ["export.to=merged"])
        assert not lock.is_locked
    assert summary["export"]["builds"][0]["ok"]


def test_a_run_refuses_a_foreign_export_folder_before_it_trains(tiny_recipe, tmp_path):
    with claimed(tmp_path, "run.json", "run"):
        (tmp_path / "run.json").write_text('{"format": 1, "settings": {}}')
    (tmp_path / "export").mkdir()
    (tmp_path / "export/mine.txt").write_text("Mine.")
    result = commands.localrl("run", tiny_recipe, "export.to=merged", "--out", tmp_path)
    assert (result.exit_code, (tmp_path / "episodes").exists()) == (2, False)


def test_a_write_that_torch_cannot_finish_is_a_message(tmp_path, capsys):
    """A limit on a file's size cuts the write short as a full disk does, and torch says the same of both."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(typer.Exit) as ending, explained():
            torch.save(torch.ones(2**23), tmp_path / "optimizer.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (ending.value.exit_code, "the disk is full" in capsys.readouterr().err) == (1, True)
