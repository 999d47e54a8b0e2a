import json
import os
import shutil
import tarfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

SLOW_FIXTURES = {"alfworld_games", "browser", "built_once", "ollama", "podman", "smol_shaped"}
"""These train or download a model, or need a program. A test that uses one, even through another fixture, is slow."""


@pytest.fixture(scope="session")
def built_once(tmp_path_factory, worker_id):
    """Gives a folder that all workers share. A failed build is not repeated, as a property test would do."""
    root = tmp_path_factory.getbasetemp()

    def folder_of(name, build):
        folder = (root if worker_id == "master" else root.parent) / f"shared-{name}"
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                folder.mkdir()
                build(folder)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("LOCALRL_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("LOCALRL_TEST_DATA does not name the folder of public games and training files")
    return Path(folder)


@pytest.fixture(scope="session")
def alfworld_games(public_data, tmp_path_factory):
    if not find_spec("alfworld"):
        pytest.skip("the alfworld extra is not installed")
    folder = tmp_path_factory.mktemp("alfworld")
    with tarfile.open(public_data / "alfworld.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def few_games(alfworld_games, tmp_path_factory):
    """The smallest games of the simplest kind, which load fastest: two for training, and one of each other split."""
    folder = tmp_path_factory.mktemp("games")
    for split, count in (("train", 2), ("valid_seen", 1), ("valid_unseen", 1)):
        games = alfworld_games.glob(f"json_2.1.1/{split}/pick_and_place_simple*/*/game.tw-pddl")
        for game in sorted(games, key=lambda game: game.stat().st_size)[:count]:
            shutil.copytree(game.parent, folder / game.parent.relative_to(alfworld_games))
    return folder


@pytest.fixture(scope="session")
def apprentice(built_once):
    from tests.support.models import build_apprentice

    return built_once("apprentice", build_apprentice)


@pytest.fixture(scope="session")
def random_models(tmp_path_factory):
    from tests.support.models import random_model, small_tokenizer

    tokenizer = small_tokenizer(["the kettle was on the stove"])
    folders = {name: tmp_path_factory.mktemp(name) for name in ("llama", "qwen3", "qwen3_5_text")}
    for name, folder in folders.items():
        random_model(name, tokenizer, folder)
    return folders


@pytest.fixture(scope="session")
def tiny_recipe(apprentice, tmp_path_factory):
    """Every stage but the export, in seconds."""
    recipe = {
        "model": {"name": str(apprentice), "precision": "float32", "max_length": 512, "token_budget": 512},
        "env": {"name": "household", "houses": 1},
        "agent": {"max_reply_tokens": 8},
        "sft": {"demonstrations": 48, "epochs": 2, "batch_size": 4, "accumulation": 2, "checkpoint_every": 2},
        "grpo": {
            "steps": 4,
            "tasks_per_step": 4,
            "group_size": 4,
            "learning_rate": 4e-3,  # Enough to move the model by far more than FP8 rounds.
            "schedule": "linear",
            "kl": 0.01,
            "validate_every": 0,  # At that rate it could be undone, and tests of other things need its last step.
            "rewards": {"success": {}, "call_budget": {"calls": 1}},
        },
        "eval": {"tasks": 8},
    }
    path = tmp_path_factory.mktemp("recipes") / "tiny.yaml"
    path.write_text(json.dumps(recipe))
    return path


@pytest.fixture(scope="session")
def tiny_run(tiny_recipe, tmp_path_factory):
    """A finished run. Tests that change it work on a copy."""
    import localrl

    return Path(localrl.run(tiny_recipe, out=tmp_path_factory.mktemp("runs") / "tiny")["path"])


@pytest.fixture(scope="session")
def family_export(built_once):
    """Gives a family's folder, with `base`, `adapter`, `data.jsonl` and, in `export`, every format of build."""
    from tests.support.families import build_family

    return lambda family: built_once(family, partial(build_family, family))


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    from localrl.export.ollama.server import private_ollama

    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH")
    with private_ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="session")
def podman():
    """Podman with a store of its own, which holds the image `BASE`."""
    from tests.support.containers import Unavailable, private_podman

    try:
        with private_podman() as folder:
            yield folder
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def smol_shaped(tmp_path_factory):
    """A tiny random model with SmolLM2's tokenizer, which llama.cpp's converter knows."""
    from transformers import AutoTokenizer

    from tests.support.models import SMOL, random_model

    folder = tmp_path_factory.mktemp("smol")
    random_model("llama", AutoTokenizer.from_pretrained(SMOL), folder, tie_word_embeddings=True)
    return folder


def pytest_itemcollected(item):
    if SLOW_FIXTURES & set(item.fixturenames):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA card")
