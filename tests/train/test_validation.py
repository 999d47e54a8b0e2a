"""No stage hands on a model that is worse than the one it was given."""

import json
from collections import Counter
from random import Random

import pytest
import torch
from safetensors.torch import load_file

import localrl
from localrl.envs.household.env import Household
from localrl.envs.protocol import EnvFailure, tasks_of
from localrl.recipe.loading import load_recipe
from localrl.records import Task
from localrl.runs.logs import read_metrics
from localrl.runtime.loading import Runtime
from localrl.train.validation import Validator, clearly_better, ranking
from tests.support import commands
from tests.support.grpo_runs import from_sft
from tests.support.validation import figures, script_validation

WORLD = '''
class Environment:
    def reset(self, **row):
        self.size = 3
        return "Wait."

    def wait(self, until: str) -> str:
        """Wait.

        Args:
            until: The hour.
        """
        return "Done."


def size(completions, environments, **others):
    return [one.size for one in environments]
'''
DEFAULT = ["grpo.validate_every=null", "grpo.steps=2", "eval.models=[grpo]"]


def same_weights(first, second):
    one, other = (load_file(folder / "adapter_model.safetensors") for folder in (first, second))
    return all(torch.equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize(
    ("earlier", "later", "undone"),
    [
        (figures([1, 1]), figures([0, 0]), True),
        (figures([1] * 32), figures([1] * 28 + [0] * 4), True),
        (figures([1] * 32), figures([1] * 29 + [0] * 3), False),
        (figures([1] * 10 + [0] * 7), figures([0] * 10 + [1] * 7), False),
        (figures([1] * 8), figures([1] * 8), False),
        (figures([1] * 8), figures([1] * 8, [3] * 8), True),
        (figures([1] * 8 + [0]), figures([1] * 9, [3] * 9), False),
        (figures([1] * 8, [3] * 8), figures([0] * 8, [0] * 8), True),
        (figures([0] * 8, [0] * 8), figures([0] * 8, [3] * 8), False),
        (figures([0] * 8, reward=[0.8] * 8), figures([0] * 8, reward=[0.1] * 8), True),
        ({"step": 1, "success": 0.6, "harness_calls": 1}, figures([1, 0]) | {"step": 2}, True),
    ],
)
def test_success_comes_first_and_calls_second_and_noise_counts_for_neither(earlier, later, undone):
    assert clearly_better(earlier, later) == undone


@pytest.mark.parametrize("measure", ["score", "reward"])
def test_an_episode_that_failed_never_beats_a_negative_score(measure):
    played, failed = (figures([0] * 8, **{measure: [-5] * 8}) | {"step": step} for step in (1, 2))
    failed["by_task"][measure] = [None] * 7 + [-4]
    assert (clearly_better(played, failed), clearly_better(failed, played)) == (True, False)
    assert ranking([played, failed], [1, 2]) == [1, 2]


def test_a_real_gain_is_seldom_undone_and_a_real_fall_nearly_always():
    rng = Random(0)

    def share_undone(before, after):
        draws = ([figures([int(rng.random() < p) for _ in range(32)]) for p in (before, after)] for _ in range(300))
        return sum(clearly_better(*pair) for pair in draws) / 300

    assert share_undone(0.5, 0.6) < 0.03
    assert share_undone(0.9, 0.5) > 0.95


@pytest.mark.parametrize(("count", "aside"), [(63, 0), (64, 8), (200, 25), (5000, 32)])
def test_tasks_are_set_aside_by_default_where_there_are_enough(count, aside):
    pool = {"train": [Task(str(number), "task") for number in range(count)]}
    validation, train = (tasks_of(split, pool.get, None) for split in ("validation", "train"))
    assert (len(validation), validation + train) == (aside, pool["train"])


def test_a_ruinous_rate_hands_on_the_start_with_its_experience_and_says_so(tiny_recipe, tiny_run, tmp_path):
    overrides = [*from_sft(tiny_run), *DEFAULT, "grpo.learning_rate=0.5", "export={to: [merged], play: 0}"]
    result = commands.localrl("run", tiny_recipe, *overrides, "--out", tmp_path)
    summary, start = (json.loads((run / "summary.json").read_text()) for run in (tmp_path, tiny_run))
    assert summary["grpo"] == {"steps": 2, "kept_step": 0}
    assert "training tasks" in summary["validation"]["grpo"]["evidence"]
    assert same_weights(tmp_path / "grpo/adapter", tiny_run / "sft/adapter")
    for kept in ("grpo", "export/harness"):
        assert (tmp_path / kept / "experience.json").read_text() == (tiny_run / "sft/experience.json").read_text()
    assert summary["eval"]["grpo"]["splits"] == start["eval"]["sft"]["splits"]
    assert "was undone" in result.stdout and "was undone" in (tmp_path / "report.html").read_text()


def test_a_run_that_was_undone_can_go_on_from_its_last_step(tiny_recipe, tiny_run, tmp_path, monkeypatch):
    script_validation(monkeypatch, 0.8, 0.2, 0.9)
    overrides = [*from_sft(tiny_run), *DEFAULT, "eval=null", "grpo.schedule=constant"]
    assert localrl.run(tiny_recipe, overrides, tmp_path / "parts")["grpo"]["kept_step"] == 0
    summary = localrl.run(tiny_recipe, [*overrides, "grpo.steps=3"], tmp_path / "parts")
    assert (summary["grpo"]["kept_step"], summary["validation"]["grpo"]["undone"]) == (3, False)
    localrl.run(tiny_recipe, [*overrides, "grpo.steps=3", "grpo.validate_every=0"], tmp_path / "whole")
    assert same_weights(tmp_path / "parts/grpo/adapter", tmp_path / "whole/grpo/adapter")


def test_where_nothing_can_be_won_the_rewards_decide(tiny_recipe, tiny_run, tmp_path):
    (tmp_path / "tasks.jsonl").write_text("\n".join(json.dumps({"prompt": f"take {n} kettle"}) for n in range(10)))
    (tmp_path / "long.py").write_text("def long(completions, **others):\n    return [len(str(c)) for c in completions]")
    env, rewards = f"env={{name: prompts, tasks: {tmp_path}/tasks.jsonl}}", f"{{long: {{file: {tmp_path}/long.py}}}}"
    overrides = ["sft=null", *DEFAULT, "eval=null", env, f"grpo.rewards={rewards}"]
    summary = localrl.run(tiny_recipe, overrides, tmp_path / "run")
    assert "by reward" in summary["validation"]["grpo"]["evidence"]
    rows = [row for row in read_metrics(tmp_path / "run/metrics.jsonl") if row["stage"] == "validation"]
    assert [(row["step"], row["reward"] > 0) for row in rows] == [(0, True), (2, True)]


def test_rewards_can_read_the_world_in_validation(tiny_recipe, tmp_path):
    (tmp_path / "world.py").write_text(WORLD)
    env, rewards = (
        f"env={{name: tools, file: {tmp_path}/world.py, seeds: 5}}",
        f"{{size: {{file: {tmp_path}/world.py}}}}",
    )
    overrides = [
        "sft=null",
        *DEFAULT,
        "eval=null",
        "grpo.steps=1",
        env,
        f"grpo.rewards={rewards}",
        "agent.actions=text",
    ]
    assert "reward 3," in localrl.run(tiny_recipe, overrides, tmp_path / "run")["validation"]["grpo"]["kept"]


def test_a_task_is_tried_again_after_an_outage_and_is_lost_if_it_always_fails(tiny_recipe, monkeypatch):
    start, tries = Household.start, Counter()

    def failing(env, task):
        tries[task] += 1
        if task == validator.tasks[0] or (task == validator.tasks[1] and tries[task] == 1):
            raise EnvFailure("it hangs")
        return start(env, task)

    monkeypatch.setattr(Household, "start", failing)
    with Runtime(load_recipe(tiny_recipe, ["env.validation_tasks=3"])) as runtime:
        validator = Validator(runtime.engine.spec.env, runtime.recipe.eval, 0)
        found = validator.score(runtime.actor, runtime.experience)
    assert (sorted(tries.values()), found["failed"], found["by_task"]["success"][0]) == ([1, 2, 2], 1, 0)
    assert [score is None for score in found["by_task"]["score"]] == [True, False, False]


def test_sft_that_ruins_the_base_is_set_aside_and_not_exported(tiny_recipe, tmp_path, capsys):
    overrides = ["grpo=null", "sft.learning_rate=0.5", "sft.max_steps=3", "export={to: [merged]}"]
    summary = localrl.run(tiny_recipe, overrides, tmp_path)
    assert summary["validation"]["sft"]["undone"]
    assert summary["eval"]["sft"]["success"] == summary["eval"]["base"]["success"] > 0
    assert not same_weights(tmp_path / "sft/adapter", tmp_path / "sft/undone")
    assert "nothing is exported" in capsys.readouterr().err and not (tmp_path / "export").exists()
