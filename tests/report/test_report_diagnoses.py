"""What the page says went wrong, for metrics that were written to show one thing each."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from localrl.recipe.loading import load_recipe
from localrl.report.charts import Series, chart, ticks
from localrl.report.diagnoses import diagnose
from localrl.report.episodes import TaskResult
from localrl.report.learning import find_fall
from localrl.report.reading import read_run
from localrl.report.scores import Difference, differences

HEALTHY = {"episodes": 36, "success": 0.8, "reward": 0.5, "harness_calls": 2, "steps": 6, "flat_groups": 0.3}
HEALTHY |= {"cut_off": 0, "invalid": 0.1, "failed": 0, "endings": {"won": 29, "out_of_steps": 7}}
FLAT = {"flat_groups": 1}
LOST = {"success": 0, "endings": {"out_of_steps": 36}}


@pytest.fixture
def findings(tmp_path):
    """Each stretch is a number of steps, and how they differ from healthy ones."""

    def of(*stretches, overrides=(), differences=(), **summary):
        steps = [HEALTHY | changes for count, changes in stretches for _ in range(count)]
        lines = [{"format": 1, "stage": "grpo", "step": step, **row} for step, row in enumerate(steps, 1)]
        recipe = load_recipe("quickstart", ["grpo.tasks_per_step=6", "grpo.group_size=6", *overrides]).model_dump()
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        (tmp_path / "summary.json").write_text(json.dumps({"format": 1, **summary}))
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        (tmp_path / "run.json").touch()
        found = diagnose(read_run(tmp_path, "run"), differences)
        return {one.title: f"{one.evidence} {one.advice}" for one in found if one.problem}

    return of


def scores(**changes):
    return {model: {"splits": {"seen": HEALTHY | changes.get(model, {})}} for model in ("base", "sft", "grpo")}


@pytest.mark.parametrize(
    "stretches",
    [
        [(20, {})],
        [(10, {}), (10, FLAT | {"success": 1, "harness_calls": 1})],
        [(8, LOST | FLAT | {"cut_off": 5}), (12, {})],
        [(16, {}), (4, FLAT)],
        [(10, {}), (3, LOST), (7, {})],
        [(19, {}), (1, LOST)],
        [(2, LOST | FLAT)],
    ],
    ids=["steady", "mastered", "slow start", "short stall", "recovered", "one hard batch", "just begun"],
)
def test_a_healthy_run_raises_no_alarm(findings, stretches):
    assert findings(*stretches, eval=scores(base=LOST | {"cut_off": 6})) == {}


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        (LOST, "`sft.demonstrations` first, or raise `env.max_steps`"),
        ({"success": 0.5}, "always won or always lost. Raise `grpo.temperature`"),
        (LOST | {"cut_off": 6}, "cut off. Raise `agent.max_reply_tokens`"),
        (LOST | {"endings": {"out_of_context": 36}}, "`model.max_length`"),
        (LOST | {"endings": {"flagged": 36}}, "flagged or vetoed"),
        ({"success": 1}, "Use harder tasks"),
    ],
)
def test_flat_groups_are_told_with_their_cause(findings, changes, advice):
    (text,) = (text for title, text in findings((12, FLAT | changes)).items() if title.startswith("Flat groups"))
    assert "In steps 1 to 12, 100% of the groups" in text
    assert advice in text


def test_a_collapse_is_dated_and_blamed_on_what_changed_with_it(findings):
    text = findings((14, {}), (6, {"success": 0.1, "harness_calls": 0.1}))["Training collapsed"]
    assert "Success fell from 80% in steps 5 to 14 to 10% in steps 15 to 20." in text
    assert "lower `grpo.rewards.harness_cost.price`" in text and "`grpo.validate_every`" in text
    text = findings((14, {}), (6, LOST | {"invalid": 6}), grpo={"kept_step": 10})["Training collapsed"]
    assert "Invalid replies rose from 2% to 100%" in text and "from step 10, before the fall" in text
    assert "price" not in text


def test_where_nothing_can_be_won_a_collapse_goes_by_reward(findings):
    own = ["grpo.rewards=[step_efficiency]"]
    found = findings((15, LOST | {"reward": 30}), (15, LOST | {"reward": -5}), overrides=own)
    assert "Reward fell from 30 in steps 1 to 15 to -5" in found["Training collapsed"]
    assert findings(*[(1, LOST | {"reward": step % 3}) for step in range(30)], overrides=own) == {}


@pytest.mark.parametrize(("rate", "tasks", "steps"), [(0.5, 2, 40), (0.3, 8, 100), (0.9, 6, 20)])
def test_luck_is_seldom_taken_for_a_collapse_and_a_real_one_is_found(rate, tasks, steps):
    """The worst case, in which a task's rollouts are all won or all lost."""
    runs = np.random.default_rng(0).binomial(tasks, rate, (300, steps)) / tasks
    assert sum(find_fall(list(run), tasks) is not None for run in runs) <= 3
    runs[:, steps // 2 :] = 0
    assert sum(find_fall(list(run), tasks) is not None for run in runs) >= 250


def test_cut_off_replies_in_training_or_in_the_last_evaluation(findings):
    found = findings((10, {"cut_off": 1.5}))
    assert list(found) == ["Replies are cut off"]
    assert "steps 6 to 10, 25% of the replies reached the limit of 10 tokens" in found["Replies are cut off"]
    found = findings((10, {}), eval=scores(grpo={"cut_off": 3}), overrides=["agent.thinking=true"])
    assert re.search("evaluation of GRPO, 50% .*`agent.thinking=false`", found["Replies are cut off"])


@pytest.mark.parametrize(
    ("changes", "title"),
    [
        ({"endings": {"out_of_context": 9}}, "Episodes run out of context"),
        ({"endings": {"stuck": 20}}, "Episodes end in invalid actions"),
        ({"endings": {"vetoed": 4}}, "The model tries to cheat"),
        ({"failed": 12}, "Episodes could not be played"),
    ],
)
def test_other_ways_that_episodes_go_wrong(findings, changes, title):
    assert list(findings((6, changes))) == [title]


def test_held_out_scores_that_are_clearly_worse_or_nothing(findings):
    def worse(clear):
        return [Difference("seen", "GRPO", "SFT", 40, {"mean": -0.3}, None, clear, gained=1, lost=13)]

    assert findings(eval=scores(), differences=worse(False)) == {}
    assert "lost 13 that SFT won" in findings(eval=scores(), differences=worse(True))["GRPO made the model worse"]
    assert list(findings(eval=scores(grpo=LOST))) == ["The trained model won nothing"]


@pytest.mark.parametrize(
    ("models", "tasks", "more", "won_more", "found"),
    [
        (("sft", "grpo"), 40, 2, False, True),
        (("sft", "grpo"), 2, 2, False, False),
        (("sft", "grpo"), 40, -1, False, False),
        (("sft", "grpo"), 40, 2, True, False),
        (("base", "sft"), 40, 2, False, False),
        (("base", "grpo"), 40, 2, False, False),
    ],
    ids=["more", "too few tasks", "fewer", "for a gain", "by SFT", "by SFT or GRPO"],
)
def test_grpo_that_calls_clearly_more_and_wins_no_more(findings, models, tasks, more, won_more, found):
    before, after = [TaskResult(False, calls=3)] * tasks, [TaskResult(won_more, calls=3 + more)] * tasks
    split = dict(zip(models, (before, after), strict=True))
    said = findings(eval=scores(), differences=differences({"seen": split, "unseen": split}))
    assert list(said) == ["GRPO raised the harness calls"] * found
    assert all("40 seen tasks, it made 2.00 more calls" in text for text in said.values())


def test_the_share_of_cut_off_replies_weighs_each_split_by_its_replies(findings):
    def found(seen, unseen):
        splits = {"seen": HEALTHY | {"episodes": 120} | seen, "unseen": HEALTHY | {"episodes": 24} | unseen}
        return findings(eval={"grpo": {"splits": splits}}, overrides=["eval.models=[grpo]"])

    assert found({"steps": 5}, {"steps": 8, "cut_off": 2}) == {}  # 48 of 792.
    assert "15% of the replies" in found({"steps": 5, "cut_off": 1}, {"steps": 8})["Replies are cut off"]  # 120 of 792.


def test_the_advice_names_settings_that_exist():
    root = Path(__file__).parents[2]
    sources = "".join((root / f"src/localrl/report/{name}.py").read_text() for name in ("diagnoses", "learning"))
    named = set(re.findall(r"`(\w+\.\w+)", sources))
    recipe = load_recipe("household-distill", ["sft={demonstrations: 1}", "grpo={}", "export={}"]).model_dump()
    recipe["env"] |= load_recipe("qwen3-8b-alfworld").env.model_dump()
    assert len(named) > 10
    assert [key for key in named if key.split(".")[1] not in recipe[key.split(".")[0]]] == []


def test_a_chart_places_and_stacks_its_points():
    series = [Series("a", "", [(1, 1), (3, 2)]), Series("b", "", [(1, 3), (3, 0)])]
    drawn = chart("", "", series, stack=True)
    assert [(one.name, one.points) for one in drawn.series] == [("b", [(0, 0), (100, 50)]), ("a", [(0, 75), (100, 50)])]
    assert drawn.tips[0][2] == "Step 1\na: 1\nb: 3"
    assert ticks(-0.7, 1) == [-1, -0.5, 0, 0.5, 1]
