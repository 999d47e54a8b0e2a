import json
import shutil
import sys

from benchmarks import learning
from localrl.recipe.loading import load_recipe


def test_each_task_is_scored_at_half_its_episodes_and_has_tasks_to_tune_on():
    for task in learning.RATES:
        recipe = load_recipe(learning.TASKS / f"{task}.yaml")
        assert recipe.grpo.steps % learning.POINTS == learning.POINTS % 2 == 0
        assert recipe.env.validation_tasks


def test_both_methods_start_from_one_adapter_and_a_run_is_not_played_twice(tiny_recipe, tmp_path, monkeypatch, capsys):
    shutil.copy(tiny_recipe, tmp_path / "household.yaml")
    monkeypatch.setattr(learning, "TASKS", tmp_path)
    arguments = ["learning", "--tasks", "household", "--seeds", "0", "--out", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", [*arguments, "--json"])
    learning.main()
    result = json.loads(capsys.readouterr().out)["household"]
    plain, default = (result[method]["mean"] for method in ("plain", "default"))
    assert [point["episodes"] for point in plain] == [point["episodes"] for point in default] == [0, 16, 32, 48, 64]
    assert plain[0] == default[0]

    monkeypatch.setattr(learning, "GrpoTrainer", None)
    monkeypatch.setattr(sys, "argv", arguments)
    learning.main()
    assert f"{default[-1]['success']:.0%}, {default[-1]['calls']:.2f}" in capsys.readouterr().out
