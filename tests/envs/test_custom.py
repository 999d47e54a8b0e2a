"""A user's subclass of `localrl.Environment`, starting from the example in the manual."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest

import localrl
from localrl import Action, InputError, RunError
from localrl.envs.registry import ENVIRONMENTS, describe_environment, open_environment
from localrl.recipe.environments import BY_NAME
from localrl.recipe.exported import exported_recipe
from localrl.recipe.loading import resolve
from localrl.rollout.engine import RolloutEngine
from localrl.rollout.spec import EpisodeSpec
from localrl.runs.logs import read_episodes
from tests.support.playing import VARIED, Script, play_one

PAGE = Path(__file__).parents[2] / "docs/reference/environments.md"
EXAMPLE = re.search(r"# world\.py\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
SPLITS = ("train", "validation", "seen", "unseen")
NUMBERS = "World.tasks = lambda self, split: [Task(str(n), 'k', row={'number': n}) for n in %s.get(split, ())]"


@pytest.fixture
def raw(tmp_path):
    def recipe(change="", **sections):
        (tmp_path / "world.py").write_text(f"import localrl\n{EXAMPLE}\n{change}\n")
        env = {"name": "custom", "file": str(tmp_path / "world.py"), "factory": "World"}
        return {"model": {"name": "a/b"}, "env": env, "harness": {"mode": "off"}, "eval": {}} | sections

    return recipe


def opened(raw, *overrides):
    return open_environment(resolve(raw, overrides).env, as_text=True)


def played(raw, *lines):
    recipe = resolve(raw)
    with closing(opened(raw)) as env:
        task = next(task for split in SPLITS for task in env.tasks(split) if task.row["number"] == 7)
        return play_one(RolloutEngine(EpisodeSpec(env, recipe.agent, recipe.harness)), Script(*lines), task)


def test_each_kind_of_settings_has_an_environment():
    assert ENVIRONMENTS.keys() == BY_NAME.keys()


def test_the_example_can_be_won_and_described(raw):
    episode = played(raw(), "50", "seven", "7")
    assert [turn.valid for turn in episode.turns] == [True, False, True]
    assert (episode.turns[0].observation, episode.ending) == ("Lower.", "won")
    assert episode.system.startswith(describe_environment(resolve(raw()).env, True).instructions + "\n")


@pytest.mark.parametrize(
    ("change", "sizes"),
    [
        ("", [70, 10, 20, 0]),
        (NUMBERS % "{'train': range(100)}", [70, 10, 20, 0]),
        (NUMBERS % "{'train': range(80), 'seen': [80, 81, 81], 'unseen': [82]}", [70, 10, 2, 1]),
        (NUMBERS % "{'train': range(80), 'unseen': [82]}", [70, 10, 0, 1]),
    ],
)
def test_no_task_is_in_two_splits(raw, change, sizes):
    splits = list(map(opened(raw(change)).tasks, SPLITS))
    assert list(map(len, splits)) == sizes
    assert len({task.id for tasks in splits for task in tasks}) == sum(sizes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("class World: pass", "subclass of localrl.Environment"),
        ("class World(Environment): pass", "start.*tasks"),
        ("World.__init__ = lambda self: 1 / 0", r"ZeroDivisionError at world.py, line \d+"),
        ("World.tasks = lambda self, split: ['one']", "localrl.Task"),
        ("World.tasks = lambda self, split: []", "no tasks"),
        ("World.tasks = lambda self, split: [Task('a', 'k', row={'n': {1}})]", "JSON"),
        ("World.tasks = lambda self, split: [Task('a', 'k', row={'n': n}) for n in (1, 2)]", "two different"),
        (NUMBERS % "{'train': [1, 2], 'seen': [2]}", "also trains on.*'2'"),
        ("World.start = lambda self, task: None", "localrl.EnvSession"),
        ("del Guessing.opening", "opening"),
        ("World.max_steps = 30", "env.max_steps=30"),
        ("World.tools = [print]", "function schemas"),
        ("World.final_answer = True", "agent.actions=tools"),
    ],
)
def test_a_faulty_class_is_refused_with_the_cause(raw, change, cause):
    with pytest.raises(InputError, match=cause):
        opened(raw(change))


def test_a_crash_is_held_against_the_model_and_an_outage_is_not(raw, capsys):
    episode = played(
        raw("Guessing.step = lambda self, action: StepResult('', won=int(action.argument) == 7)"), "x", "7"
    )
    assert ([turn.valid for turn in episode.turns], episode.ending) == ([False, True], "won")
    assert "ValueError" in episode.turns[0].observation and "world.py" in capsys.readouterr().err
    episode = played(raw("Guessing.finish = lambda self, episode: 1 / 0"), "7")
    assert (episode.ending, episode.broke_grader) == ("lost", True)
    assert played(raw("def down(*_): raise localrl.EnvFailure('down')\nGuessing.step = down"), "7").failed
    with pytest.raises(RunError, match="StepResult"):
        played(raw("Guessing.step = lambda self, action: 'text'"), "7")


def test_a_final_answer_is_graded_by_finish(raw):
    change = "World.tools, World.final_answer = (), True\n"
    change += "Guessing.finish = lambda self, e: localrl.Verdict(e.turns[-1].action.argument == '7', 0.5)"
    assert [(e.ending, e.score) for e in (played(raw(change), line) for line in "78")] == [("won", 0.5), ("lost", 0.5)]


def test_demonstrations_need_an_expert_before_the_model_loads(raw, tmp_path):
    (tmp_path / "recipe.yaml").write_text(json.dumps(raw(sft={"demonstrations": 2})))
    with pytest.raises(InputError, match="expert"):
        localrl.run(tmp_path / "recipe.yaml", out=tmp_path / "run")
    env = opened(raw("def expert(self, episode, rng): yield localrl.Action.command('7')\nWorld.expert = expert"))
    assert env.has_expert and next(env.expert(None, None)) == Action.command("7")


def test_an_export_cannot_have_it_run(raw, tmp_path):
    (tmp_path / "recipe.yaml").write_text(json.dumps(raw()))
    with pytest.raises(InputError, match="own code"):
        exported_recipe(tmp_path / "recipe.yaml")


@pytest.mark.slow
def test_it_is_trained_and_evaluated_on_separate_tasks(raw, random_models, tmp_path):
    (tmp_path / "varied.py").write_text(VARIED)
    recipe = raw(
        model={"name": str(random_models["llama"]), "precision": "float32", "quantization": "none", "max_length": 512},
        agent={"max_reply_tokens": 4, "max_invalid": 1},
        grpo={"steps": 1, "tasks_per_step": 2, "group_size": 2, "validate_every": 0, "protect_wins": False},
        eval={"tasks": 2, "models": ["grpo"]},
    )
    recipe["grpo"]["rewards"] = {"success": {}, "varied": {"file": "varied.py"}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    summary = localrl.run(tmp_path / "recipe.yaml", out=tmp_path / "run")
    assert (summary["grpo"]["steps"], summary["eval"]["grpo"]["episodes"]) == (1, 2)
    env = opened(raw())
    for pattern, split in (("grpo-*", "train"), ("eval-*", "seen")):
        tasks = {one.task for path in (tmp_path / "run/episodes").glob(pattern) for one in read_episodes(path)}
        assert len(tasks) == 2 and tasks <= set(env.tasks(split))
