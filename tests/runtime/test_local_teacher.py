"""Unloading a teacher, from servers of the tests' own."""

import json
import shutil
from contextlib import contextmanager

import httpx
import pytest

import localrl
from localrl.commands.run import training
from localrl.recipe.endpoints import EndpointSettings
from localrl.rollout.agents.expert import ExpertAgent
from localrl.runtime.local_teacher import is_local, unload_teacher
from tests.support.servers import completion, mock_server


@contextmanager
def mock_ollama(loaded, refuses=False):
    """A reply loads its model. `loaded` is a set of names."""

    def answer(path, body):
        if path == "/api/ps":
            return 200, {"models": [{"name": name} for name in loaded]}
        request = json.loads(body)
        name = request["model"] if ":" in request["model"] else f"{request['model']}:latest"
        if path == "/v1/chat/completions":
            loaded.add(name)
            return completion("go desk")
        if (path, request["keep_alive"], refuses) != ("/api/generate", 0, False):
            return 500, {}
        loaded.remove(name)
        return 200, {"done_reason": "unload"}

    with mock_server(answer) as address:
        yield f"{address}/v1"


@pytest.mark.parametrize(
    ("model", "left"), [("big", {"big:8b"}), ("big:8b", {"big:latest"}), ("other", {"big:8b", "big:latest"})]
)
def test_only_the_named_model_is_unloaded(model, left):
    with mock_ollama(loaded := {"big:latest", "big:8b"}) as address:
        unload_teacher(EndpointSettings(base_url=address, model=model))
    assert loaded == left


def test_a_refusal_is_a_warning_and_another_kind_of_server_is_left_alone(capsys):
    with mock_ollama({"big:latest"}, refuses=True) as address:
        unload_teacher(EndpointSettings(base_url=address, model="big"))
    assert "ollama stop big" in capsys.readouterr().err
    paths = []
    with mock_server(lambda path, body: paths.append(path) or (404, {})) as address:
        unload_teacher(EndpointSettings(base_url=f"{address}/v1", model="big"))
    assert (paths, capsys.readouterr().err) == (["/api/ps"], "")


def test_only_this_machine_is_local():
    hosts = ("localhost", "127.0.0.2", "[::1]", "0.0.0.0", "192.0.2.1", "localhost.example.org")
    found = [is_local(EndpointSettings(base_url=f"http://{host}:1/v1", model="big")) for host in hosts]
    assert found == [True] * 4 + [False] * 2


def test_a_real_ollama_lets_go_of_the_model(ollama, family_export, tmp_path):
    shutil.copytree(family_export("chatml") / "export", tmp_path, dirs_exist_ok=True)
    ollama.create("teacher", tmp_path / "ollama/Modelfile")
    ollama.chat({"model": "teacher", "messages": [{"role": "user", "content": "Hi."}], "options": {"num_predict": 1}})

    def loaded():
        return [model["name"] for model in httpx.get(f"{ollama.address}/api/ps", trust_env=False).json()["models"]]

    assert "teacher:latest" in loaded()
    unload_teacher(EndpointSettings(base_url=f"{ollama.address}/v1", model="teacher"))
    assert "teacher:latest" not in loaded()


def test_a_run_trains_only_once_its_teacher_is_unloaded(tiny_recipe, tmp_path, monkeypatch):
    def train(*arguments):
        raise KeyboardInterrupt

    def demonstrate(engine, teacher, start, *others):
        seen.append(set(loaded))
        teacher.require_answer("sft.teacher")
        seen.append(set(loaded))
        return played(engine, ExpertAgent(engine.spec), start, *others)

    loaded, seen, played = {"big:latest", "other:latest"}, [], training.demonstrate
    monkeypatch.setattr(training, "demonstrate", demonstrate)
    monkeypatch.setattr("localrl.train.sft.train_sft", train)
    with mock_ollama(loaded) as address, pytest.raises(KeyboardInterrupt):
        teacher = f"sft.teacher={{base_url: '{address}', model: big}}"
        localrl.run(tiny_recipe, [teacher, "sft.demonstrations=2"], tmp_path)
    assert [*seen, loaded] == [{"other:latest"}, {"big:latest", "other:latest"}, {"other:latest"}]
