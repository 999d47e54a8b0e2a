"""`localrl export --push`, against a hub of our own."""

import json
import shutil

import pytest

from localrl import write_report
from localrl.cli.tables import print_scores
from localrl.harness.entries import Entry
from localrl.harness.experience import Experience
from tests.support import commands
from tests.support.hub import REPO, mock_hub


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.fixture
def hub(run):
    with mock_hub() as hub:
        yield hub


def push(target, *arguments, to="merged"):
    return commands.localrl("export", target, "--to", to, "--push", REPO, "export.check=false", *arguments)


@pytest.mark.slow
def test_one_model_goes_to_the_root_of_a_private_repository_and_a_second_push_takes_its_place(run, hub):
    result = push(run, to="fp8,merged")
    assert (result.exit_code, hub.private, hub.logins) == (0, True, 2), result.stderr
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model-00001.safetensors"):
        assert hub.files[name] == (run / "export/fp8" / name).read_bytes()
    assert {"README.md", "check.json", "harness/experience.json", "merged/config.json"} < hub.files.keys()
    assert not any("reference" in name or name.startswith(".") for name in hub.files)

    hub.files |= {"LICENSE": b"Mine.", "merged/localrl.json": b"Edited."}
    (run / "export/merged/diary.txt").write_text("Not for the hub.")
    assert push(run).exit_code == 0
    assert hub.files["config.json"] == (run / "export/merged/config.json").read_bytes()
    assert [name for name in hub.files if name.startswith(("merged/", "diary"))] == ["merged/localrl.json"]
    assert (hub.files["LICENSE"], "MODEL_CARD.md" in hub.files) == (b"Mine.", False)


def test_the_card_the_report_and_the_table_say_how_many_steps_a_score_allowed(run, hub, capsys):
    scores = json.loads((run / "summary.json").read_text())["eval"]
    print_scores(scores)
    table = capsys.readouterr().out
    assert push(run).exit_code == 0
    for text in (table, hub.files["README.md"].decode(), write_report(run).path.read_text()):
        assert f"take {scores['grpo']['env']['max_steps']} steps" in " ".join(text.split())


def test_another_model_is_refused_before_it_is_built_or_trained(run, hub, tiny_recipe, tmp_path):
    assert push(run / "grpo/adapter").exit_code == 0
    for result in (
        push(run / "sft/adapter"),
        commands.localrl("run", tiny_recipe, f"export={{to: merged, hub_repo: {REPO}}}", "--out", tmp_path / "new"),
    ):
        assert (result.exit_code, "holds another model" in result.stderr) == (2, True), result.stderr
    assert hub.commits == 1
    assert not (run / "sft/adapter/export").exists() and not (tmp_path / "new/episodes").exists()


@pytest.mark.slow
def test_what_a_person_wrote_on_the_hub_stays(run, hub):
    hub.private, hub.files = True, {"README.md": b"My own words."}
    assert push(run).exit_code == 0
    assert (hub.files["README.md"], b"## Builds" in hub.files["MODEL_CARD.md"]) == (b"My own words.", True)
    for name in ("generation_config.json", "model-00001.safetensors"):
        pushed, hub.files[name] = hub.files[name], b"Edited."
        result = push(run)
        assert (result.exit_code, name in result.stderr, hub.commits) == (1, True, 1)
        hub.files[name] = pushed


@pytest.mark.parametrize("files", [["model.safetensors"], ["model.safetensors", "check.json"]])
def test_a_repository_with_other_weights_is_refused(run, hub, files):
    hub.private, hub.files = True, dict.fromkeys(files, b"{}")
    result = push(run)
    assert (result.exit_code, "holds other files" in result.stderr, hub.commits) == (2, True, 0)


def test_a_public_repository_needs_the_word_of_this_command(run, hub):
    hub.private = False
    recipe = (run / "recipe.yaml").read_text()
    assert "\nexport:\n" in recipe
    (run / "recipe.yaml").write_text(recipe.replace("\nexport:\n", "\nexport: {allow_public: true}\n"))
    result = push(run)
    assert (result.exit_code, "is public" in result.stderr, hub.commits) == (2, True, 0)
    assert (push(run, "export.allow_public=true").exit_code, hub.commits) == (0, 1)


def test_keys_addresses_and_home_paths_are_masked_on_the_hub_and_only_there(run, hub, apprentice, tmp_path):
    secrets = ["sk-" + "a1_b" * 8, "ada_lovelace@mail.org", "/home/ada_l"]
    notes = [Entry.note("", f'Lesson {word}: use "{secret}"') for word, secret in zip("xyz", secrets, strict=True)]
    for path in run.glob("*/experience.json"):
        Experience(notes).save(path)
    assert push(run).exit_code == 0
    card = run / "export/README.md"
    card.write_text(f"{card.read_text()}\nWrite to {secrets[1]}.")
    assert push(run).exit_code == 0

    texts = b" ".join(content for name, content in hub.files.items() if "token" not in name and "model" not in name)
    assert [part for part in (b"a1_b", b"a1\\_b", b"lovelace", b"/ada") if part in texts] == []
    folders = [str(folder).encode() for folder in (apprentice, run)]
    assert [name for name, content in hub.files.items() if any(folder in content for folder in folders)] == []
    assert b"Write to" in hub.files["README.md"]
    for name in ("experience.json", "experience.md"):
        (tmp_path / name).write_bytes(hub.files[f"harness/{name}"])
        assert sorted(entry.text[:8] for entry in Experience.load(tmp_path / name).entries) == [
            note.text[:8] for note in notes
        ]
    assert json.loads(hub.files["harness/prompts.json"]) == json.loads(
        (run / "export/harness/prompts.json").read_text()
    )
    assert list(Experience.load(run / "export/harness/experience.json").entries) == notes
