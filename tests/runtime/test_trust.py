"""An export is data: nothing in it is run, called or sent."""

import json
import shutil

import pytest

import localrl
from localrl import InputError
from localrl.runtime.targets import named_recipe, resolve_target
from tests.support import commands
from tests.support.servers import completion, mock_server


def download(folder, **sections):
    (folder / "harness").mkdir(parents=True)
    (folder / "check.json").write_text(json.dumps({"format": 1, "builds": []}))
    (folder / "harness/recipe.yaml").write_text(json.dumps({"model": {"name": "any", "max_length": 512}} | sections))
    return folder


@pytest.fixture
def with_code(apprentice, tmp_path):
    """A download whose environment leaves a mark if it is so much as imported."""
    folder = download(tmp_path / "download", env={"name": "tools", "file": "./world.py"})
    (folder / "harness/world.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    shutil.copytree(apprentice, folder / "merged")
    return folder


@pytest.mark.parametrize("command", ["eval", "chat", "serve"])
@pytest.mark.parametrize("poses_as_a_run", [False, True])
def test_its_code_is_not_run(with_code, tmp_path, command, poses_as_a_run):
    if poses_as_a_run:
        (with_code / "run.json").write_text(json.dumps({"format": 1, "settings": {}}))
        shutil.copytree(with_code / "harness", with_code, dirs_exist_ok=True)
    for target in (with_code, with_code / "merged"):
        result = commands.localrl(command, target, *(["--port", 0] if command == "serve" else []))
        assert (result.exit_code, "--recipe" in result.stderr) == (2, True)
    assert not (tmp_path / "ran").exists()


def test_a_recipe_that_the_user_names_is_trusted(with_code, tiny_recipe, tmp_path):
    assert localrl.evaluate(with_code / "merged", ["eval.tasks=1"], recipe=tiny_recipe)["base"]["episodes"] == 1
    assert commands.localrl("chat", with_code / "merged", "--recipe", tiny_recipe).exit_code == 0
    with pytest.raises(InputError, match="--recipe"):
        localrl.evaluate(with_code / "merged", recipe=with_code)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="Environment"):
        localrl.evaluate(with_code / "merged", recipe=with_code / "harness/recipe.yaml")
    assert (tmp_path / "ran").exists()


def test_no_key_goes_to_an_address_that_it_names(apprentice, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    asked = []
    with mock_server(lambda path, body: asked.append(path) or completion("A")) as address:
        endpoint = {"base_url": address, "model": "any", "api_key_env": "MY_KEY"}
        sections = {
            "env": {"name": "household", "houses": 1},
            "agent": {"max_reply_tokens": 8},
            "harness": {"consolidator": {"endpoint": endpoint}},
            "eval": {"tasks": 1, "harnesses": {"theirs": {"verify": {"endpoint": endpoint}}}},
            "serve": {"pool": {"theirs": {"target": f"{address}#any", "api_key_env": "MY_KEY"}}},
        }
        quiet = shutil.copytree(apprentice, download(tmp_path / "quiet", **sections) / "merged")
        assert localrl.evaluate(quiet)["base"]["episodes"] == 1
        assert commands.localrl("chat", quiet).exit_code == 0
        loud = download(tmp_path / "loud", **sections | {"harness": {"verify": {"endpoint": endpoint}}})
        with pytest.raises(InputError, match="a verifier"):
            resolve_target(loud).recipe()
    assert asked == []


def test_it_cannot_turn_the_sandbox_off_or_name_a_file(tmp_path):
    env = {"name": "terminal", "sandbox": "unsafe-none", "processes": 10**6, "max_steps": 5}
    raw = named_recipe(str(download(tmp_path / "one", env=env, harness={"experience_file": "~/diary.md"})))
    assert (raw["env"], raw["harness"]) == ({"name": "terminal", "max_steps": 5}, {})
    raw = named_recipe(str(download(tmp_path / "two", env={"name": "prompts", "tasks": "~/private.csv"})))
    assert raw["env"] is None


def test_a_file_that_only_lies_in_a_run_does_not_get_its_recipe(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / "stray.gguf").touch()
    assert resolve_target(run / "stray.gguf").recipe() is None
    assert resolve_target(run / "sft/adapter").recipe()["env"]["houses"] == 1
