"""`grpo.advantage`: the user's own function in place of the built-in advantages."""

import json

import pytest

import localrl
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import load_recipe
from localrl.runs.identity import blamed_code, changed_keys, identity
from localrl.train.grpo.advantages import load_estimator
from localrl.train.grpo.update import Updater
from tests.support.groups import branching_groups
from tests.support.models import gradient, relative_error, tuned_policy
from tests.support.playing import episode


def settings_for(path, returned):
    path.write_text(f"import numpy\ndef advantages(group):\n    return {returned}\n")
    return GrpoSettings(advantage={"file": str(path)})


def recipe_with(folder, source):
    (folder / "estimator.py").write_text(source)
    grpo = {"advantage": {"file": "estimator.py"}}
    recipe = {"model": {"name": "nobody/absent"}, "env": {"name": "household"}, "grpo": grpo}
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe))
    return path


def test_opposite_advantages_give_the_opposite_gradient(random_models, tmp_path):
    policy = tuned_policy(random_models["llama"])
    groups, gradients = branching_groups(policy), []
    opposite = settings_for(tmp_path / "opposite.py", "(r := numpy.array([e.reward for e in group])).mean() - r")
    for settings in (GrpoSettings(), opposite):
        Updater(policy, settings).accumulate(groups)
        gradients.append(gradient(policy))
    assert relative_error(-gradients[1], gradients[0]) < 1e-4


def test_an_entry_is_a_number_or_one_for_each_turn(tmp_path):
    estimator = load_estimator(settings_for(tmp_path / "mixed.py", "[2, numpy.array([0.5, -1])]"))
    assert estimator([episode("a", "b", "c"), episode("a", "b")]) == [[2, 2, 2], [0.5, -1]]


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        ("1 / 0", "ZeroDivisionError.*line 3"),
        ("[1]", "2 episodes"),
        ("[0, [1, 2]]", "1 turns"),
        ("[0, numpy.nan]", "nan"),
    ],
)
def test_a_bad_result_names_its_cause(tmp_path, returned, cause):
    with pytest.raises(localrl.RunError, match=f"faulty.py.*{cause}"):
        load_estimator(settings_for(tmp_path / "faulty.py", returned))([episode("a"), episode("a")])


@pytest.mark.parametrize(
    ("source", "overrides", "cause"),
    [
        ("def other(group): ...", [], "no function named 'advantages'"),
        ("def advantages(group, extra): ...", [], "one argument"),
        ("async def advantages(group): ...", [], "async"),
        ("def advantages(group): ...", ["grpo.step_credit=1"], "step_credit"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused_before_the_model_loads(tmp_path, source, overrides, cause):
    with pytest.raises(localrl.InputError, match=cause):
        localrl.run(recipe_with(tmp_path, source), overrides, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_file_is_copied_and_is_part_of_the_run(tmp_path):
    original = recipe_with(tmp_path, "def advantages(group): ...")
    localrl.init(str(original), tmp_path / "copy")
    recipe = load_recipe(tmp_path / "copy/recipe.yaml")
    before = identity(recipe)
    (tmp_path / "copy/estimator.py").write_text("def advantages(group): return []")
    assert changed_keys(before, identity(recipe)) == ["grpo.advantage.file"]
    assert "grpo.advantage.file" in blamed_code(recipe, "'advantages' in estimator.py raised")
    assert not blamed_code(recipe, "Some other file is missing.")
