import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

import localrl
from localrl.data.conversations import from_episode
from localrl.envs.alfworld.env import Alfworld
from localrl.envs.alfworld.text import THING, perceive
from localrl.envs.protocol import EnvFailure, StepResult
from localrl.harness.experience import Experience
from localrl.recipe.environments import AlfworldSettings
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.model import AgentSettings
from localrl.records import Action
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.spec import EpisodeSpec
from localrl.runs.logs import read_metrics
from tests.support.playing import VARIED, Script, play_one
from tests.support.servers import mock_server


def opened(folder, **settings):
    return closing(Alfworld(AlfworldSettings(name="alfworld", data=str(folder), **settings)))


def driver_of(env):
    return RolloutEngine(EpisodeSpec(env, AgentSettings(), HarnessSettings()))


def smallest(env, folder, split, kind=None):
    """Small games load fastest."""
    tasks = [task for task in env.tasks(split) if kind in (None, task.kind)]
    return min(tasks, key=lambda task: (folder / "json_2.1.1" / task.id / "game.tw-pddl").stat().st_size)


def with_new_grammar(game):
    """The game as version 2.1.3 has it: the package's own grammar, around the game's goal."""
    content = json.loads(game.read_text())
    goal = re.search(r"Your task is to: [^\"]*", content["grammar"])[0]
    data = Path(find_spec("alfworld").origin).parent / "data"
    grammar = (data / "alfred.twl2").read_text().replace("Your task is to: UNKNOWN GOAL.", goal)
    game.write_text(json.dumps(content | {"grammar": grammar, "pddl_domain": (data / "alfred.pddl").read_text()}))


def test_observations_are_read():
    percept = perceive("You open the fridge 1. The fridge 1 is open. In it, you see a egg 2, and a mug 10.")
    assert (percept.at, percept.contents) == ("fridge 1", {"fridge 1": ["egg 2", "mug 10"]})
    assert perceive("You arrive at loc 3. The drawer 2 is closed.").contents == {}
    assert perceive("On the shelf 1, you see nothing.").contents == {"shelf 1": []}
    assert perceive("You heat the egg 2 using the microwave 1.").states == {"egg 2": "hot"}


def test_missing_games_are_explained(alfworld_games, tmp_path):
    with pytest.raises(localrl.InputError, match=r"env\.data=null"):
        opened(tmp_path)


def test_games_are_fetched_once_and_a_failed_fetch_leaves_nothing(few_games, tmp_path, monkeypatch):
    whole = Path(shutil.make_archive(tmp_path / "games", "zip", few_games)).read_bytes()
    answers = [(404, b""), (200, whole[:-99]), (200, whole)]
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "cache"))
    with mock_server(lambda path, body: answers.pop(0)) as address:
        monkeypatch.setattr("localrl.envs.alfworld.env.GAMES_URL", address)
        for cause in ("404", "not a zip"):
            with pytest.raises(localrl.RunError, match=cause):
                Alfworld(AlfworldSettings(name="alfworld"))
            assert {path.name for path in (tmp_path / "cache").iterdir()} <= {".lock"}
        for _ in range(2):
            assert len(Alfworld(AlfworldSettings(name="alfworld")).tasks("train")) == 2


@pytest.mark.parametrize(
    ("recipe", "family"),
    [("qwen3-8b-alfworld", "qwen3"), ("llama3.1-8b-alfworld", "llama3.1"), ("qwen3.5-9b-alfworld", "qwen3.5")],
)
def test_each_large_recipe_has_a_smoke_run_on_a_tiny_model_of_its_family(
    few_games, family_export, tmp_path, recipe, family
):
    (tmp_path / "varied.py").write_text(VARIED)
    overrides = [f"model.name={family_export(family) / 'base'}", f"env.data={few_games}", "env.validation_tasks=1"]
    overrides += ["env.workers=1", "sft.demonstrations=1", "agent.max_invalid=1", "agent.max_reply_tokens=16"]
    overrides += ["grpo.steps=1", "grpo.tasks_per_step=1", "grpo.group_size=2", "grpo.protect_wins=false"]
    overrides += [f"grpo.rewards.varied.file={tmp_path / 'varied.py'}", "eval.models=[grpo]", "eval.tasks.unseen=0"]
    summary = localrl.run(recipe, [*overrides, "export.check_tokens=64"], tmp_path / "run", smoke=True)
    (step,) = (row for row in read_metrics(tmp_path / "run/metrics.jsonl") if row["stage"] == "grpo")
    assert step["grad_norm"] > 0
    builds = {build["name"]: build["ok"] for build in summary["export"]["builds"]}
    assert builds == dict.fromkeys(["gguf-q4_k_m", "gguf-q8_0", "fp8", "ollama"], True)


def test_the_expert_wins_every_kind_of_task(alfworld_games):
    with opened(alfworld_games) as env:
        assert [len(env.tasks(split)) for split in ("train", "validation", "seen", "unseen")] == [328, 32, 140, 134]
        tasks = [
            smallest(env, alfworld_games, "train", kind) for kind in ("put", "look", "clean", "heat", "cool", "two")
        ]
        engine = driver_of(env)
        episodes = engine.play([(task, 0) for task in tasks], ExpertAgent(engine.spec), Experience())
    assert [episode.ending for episode in episodes] == ["won"] * 6
    assert all(episode.harness_calls for episode in episodes)
    assert any(entry.kind == "hint" for entry in engine.learn(Experience(), episodes).entries)


def test_the_teacher_goes_on_after_its_planted_mistakes_which_are_not_imitated(alfworld_games):
    with opened(alfworld_games) as env:
        engine, task = driver_of(env), smallest(env, alfworld_games, "train", "two")
        episodes = engine.play([(task, seed) for seed in range(8)], ExpertAgent(engine.spec, True), Experience())
    assert all(episode.won for episode in episodes)
    refused = [turn for episode in episodes for turn in episode.turns if not turn.valid]
    assert {turn.action.verb for turn in refused} == {"take"}
    learned = [reply for episode in episodes for _, reply in from_episode(episode, engine.spec).exchanges]
    assert len(learned) == sum(len(episode.turns) for episode in episodes) - len(refused)


def test_a_demonstration_wins_when_replayed_in_both_game_versions(alfworld_games, tmp_path):
    with opened(alfworld_games) as env:
        task, engine = smallest(env, alfworld_games, "train", "put"), driver_of(env)
        commands = [turn.message["content"] for turn in play_one(engine, ExpertAgent(engine.spec), task).turns]
        old = play_one(engine, Script(*commands), task)
    copy = shutil.copytree(alfworld_games / "json_2.1.1" / task.id, tmp_path / "json_2.1.1" / task.id)
    with_new_grammar(copy / "game.tw-pddl")
    with opened(tmp_path, admissible_commands=True) as env:
        new = play_one(driver_of(env), Script(*commands), task)
    assert old.won and new.won
    assert " in/on the " in old.turns[-1].observation
    assert new.turns[-1].observation.startswith("You move the ")
    assert perceive(old.turns[-1].observation) == perceive(new.turns[-1].observation)
    assert "You can: go to" in new.opening


UNCHANGED_TEXTWORLD = """
import json, sys, textworld
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

path, *commands = sys.argv[1:]
game = textworld.start(path, textworld.EnvInfos(admissible_commands=True), wrappers=[AlfredDemangler])
game.reset()
states = (game.step(command)[0] for command in commands)
print(json.dumps([f"{s.feedback.strip()}\\nYou can: {', '.join(s['admissible_commands'])}." for s in states]))
"""


def test_a_game_says_what_it_says_in_unchanged_textworld(alfworld_games):
    """A new worker plays it again, from the translation that the first one saved."""
    with opened(alfworld_games, admissible_commands=True) as env:
        task, engine = smallest(env, alfworld_games, "train", "heat"), driver_of(env)
        played = play_one(engine, ExpertAgent(engine.spec), task)
        (saved,) = Path(env._translations.name).iterdir()
        written = saved.stat().st_mtime_ns
        env._workers.pop().close()
        assert play_one(engine, ExpertAgent(engine.spec), task) == played
        assert saved.stat().st_mtime_ns == written
    assert not saved.exists()
    turns = [turn for turn in played.turns if not turn.harness]
    commands = [re.sub(r"^move (.*) to ", r"put \1 in/on ", turn.action.argument) for turn in turns]
    game = alfworld_games / "json_2.1.1" / task.id / "game.tw-pddl"
    said = subprocess.check_output([sys.executable, "-c", UNCHANGED_TEXTWORLD, game, *commands], text=True)
    assert played.won
    assert [turn.observation for turn in turns] == json.loads(said.splitlines()[-1])


@pytest.mark.parametrize(("fault", "cause"), [(signal.SIGKILL, "stopped"), (signal.SIGSTOP, "no answer")])
def test_a_dead_or_hung_worker_costs_its_game_and_is_replaced(alfworld_games, fault, cause):
    with opened(alfworld_games, workers=1) as env:
        task = smallest(env, alfworld_games, "train")
        session = env.start(task)
        (worker,) = env._workers
        worker._timeout = 0.5
        worker.process.send_signal(fault)
        with pytest.raises(EnvFailure, match=cause):
            session.step(Action.command("look"))
        assert env.start(task).step(Action.command("look")).valid
        (replacement,) = env._workers
    assert not worker.alive and not replacement.alive


def test_a_finished_games_engine_is_reused_and_starts_afresh(alfworld_games):
    with opened(alfworld_games, workers=1) as env:
        task = smallest(env, alfworld_games, "train")
        still_open = env.start(task)
        for kind in ("look", "clean"):
            env.start(smallest(env, alfworld_games, "train", kind)).close()
        reused = env.start(task)
        maps = Path(f"/proc/{env._workers[0].process.pid}/maps").read_text()
        assert len(set(re.findall(r"\S*libdownward\S*", maps))) == 2
        assert reused.opening == still_open.opening
        walk = Action.command(f"go to {re.search(THING, reused.opening)[0]}")
        assert reused.step(walk) == still_open.step(walk) != StepResult("Nothing happens.", valid=False)


def test_the_small_recipe_goes_through_every_stage(few_games, smol_shaped, tmp_path):
    overrides = [f"model.name={smol_shaped}", f"env.data={few_games}", "sft.demonstrations=2", "grpo.steps=1"]
    overrides += ["grpo.tasks_per_step=1", "env.validation_tasks=0", "eval.tasks=2"]
    summary = localrl.run("alfworld-135m", overrides, tmp_path / "run")
    assert list(summary["seconds"]) == ["demonstrations", "sft", "grpo", "eval", "export"]
    assert [list(score["splits"]) for score in summary["eval"].values()] == [["seen", "unseen"]] * 3
    assert [(build["ok"], build["play"]["episodes"]) for build in summary["export"]["builds"]] == [(True, 1)]
