import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localrl
from localrl import InputError
from localrl.recipe.loading import load_recipe
from localrl.rewards.combined import Rewards

MINIMAL = "model:\n  name: some/model\nenv:\n  name: household\nharness:\n  mode: off\ngrpo:\n  learning_rate: 1e-5\n"


@pytest.mark.parametrize("name", localrl.recipes())
def test_every_bundled_recipe_loads_with_its_rewards(name):
    recipe = load_recipe(name)
    assert recipe.grpo or recipe.verifier or recipe.distill or recipe.improve
    assert not recipe.grpo or set(Rewards(recipe.grpo).state) == set(recipe.grpo.rewards)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_yaml_means_what_people_mean_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "r.yaml").write_text(MINIMAL, encoding=encoding, newline=newline)
    recipe = load_recipe(tmp_path / "r.yaml")
    assert (recipe.harness.mode, recipe.grpo.learning_rate, recipe.sft) == ("off", 1e-5, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [(MINIMAL + "grpo:\n  steps: 3\n", "duplicate key"), ("model:\n\tname: x", "line 2"), ("", "not a recipe")],
)
def test_broken_yaml_is_explained(tmp_path, text, cause):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_recipe(tmp_path / "r.yaml")


def test_overrides_set_skip_and_remove():
    recipe = load_recipe("quickstart", ["seed=3", "sft=null", "grpo.rewards.harness_cost=null", "eval.tasks=5"])
    assert (recipe.seed, recipe.sft, list(recipe.grpo.rewards)) == (3, None, ["success"])
    assert recipe.eval.tasks == {"seen": 5, "unseen": 5}


def test_an_override_reaches_into_a_shorthand():
    overrides = ["eval.tasks=4", "eval.tasks.seen=2", "grpo.rewards=[success]", "grpo.rewards.success.weight=2"]
    recipe = load_recipe("quickstart", overrides)
    assert (recipe.eval.tasks, recipe.grpo.rewards["success"].weight) == ({"seen": 2, "unseen": 4}, 2)


def test_overriding_one_default_reward_keeps_the_others(tmp_path):
    (tmp_path / "r.yaml").write_text(MINIMAL)
    rewards = load_recipe(tmp_path / "r.yaml", ["grpo.rewards.harness_cost.price=0.2"]).grpo.rewards
    assert list(rewards) == ["success", "harness_cost"]
    assert rewards["harness_cost"].model_extra == {"price": 0.2}


@pytest.mark.slow
@given(st.floats(1e-12, 1))
def test_any_spelling_of_a_rate_survives_an_override(rate):
    for text in (repr(rate), f"{rate:.17e}"):
        assert load_recipe("quickstart", [f"grpo.learning_rate={text}"]).grpo.learning_rate == rate


@given(
    st.lists(st.sampled_from(["grpo", "env", "name", "rewards", "data", "sft", "eval", "tasks", "x", ""]), max_size=4),
    st.text("[]{}:,&*!-~1e. anul'\"", max_size=8),
)
def test_any_override_gives_a_recipe_or_an_input_error(names, value):
    try:
        result = load_recipe("quickstart", [f"{'.'.join(names)}={value}"])
    except InputError as error:
        result = str(error)
    assert result


def test_paths_start_at_the_recipe_but_overrides_at_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    for path in (tmp_path / "a.jsonl", tmp_path / "sub/a.jsonl"):
        path.touch()
    (tmp_path / "sub/r.yaml").write_text(MINIMAL + "sft:\n  data: [a.jsonl]\n")
    monkeypatch.chdir(tmp_path)
    assert load_recipe("sub/r.yaml").sft.data == [str(tmp_path / "sub/a.jsonl")]
    assert load_recipe("sub/r.yaml", ["sft.data=[a.jsonl]"]).sft.data == [str(tmp_path / "a.jsonl")]


def test_init_makes_a_copy_that_stands_alone_and_never_overwrites(tmp_path):
    path = localrl.init("quickstart", tmp_path / "mine")
    assert "# Commands are" in path.read_text()
    moved = (tmp_path / "mine").rename(tmp_path / "moved")
    copy, original = load_recipe(moved / "recipe.yaml"), load_recipe("quickstart")
    assert copy.grpo.rewards["success"].file == str(moved / "reward_fns/success.py")
    assert copy.grpo.rewards["harness_cost"].model_extra == original.grpo.rewards["harness_cost"].model_extra
    assert copy.model_dump(exclude={"grpo"}) == original.model_dump(exclude={"grpo"})
    with pytest.raises(InputError, match="already exists"):
        localrl.init("quickstart", moved)


def test_init_copies_training_data(tmp_path):
    (tmp_path / "rows.jsonl").write_text("rows")
    (tmp_path / "r.yaml").write_text(json.dumps({"model": {"name": "a/b"}, "sft": {"data": ["rows.jsonl"]}}))
    (copied,) = load_recipe(localrl.init(tmp_path / "r.yaml", tmp_path / "mine")).sft.data
    assert Path(copied) == tmp_path / "mine/data/rows.jsonl"
    assert Path(copied).read_text() == "rows"


def test_a_summary_for_a_retry_must_leave_room_for_its_prompt():
    with pytest.raises(InputError, match=r"harness\.attempts\.summary_tokens must be less"):
        load_recipe("quickstart", ["harness.attempts={retries: 1, summary_tokens: 99999}"])
