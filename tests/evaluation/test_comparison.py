"""Grids of models and harnesses, and their statistics."""

import json
import re
import shutil
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import localrl
from localrl import InputError
from localrl.evaluation.intervals import is_clear, paired_difference, pass_at, rate_interval, success_interval
from localrl.harness.experience import Experience
from localrl.runs.logs import read_episodes
from tests.support.commands import localrl as command
from tests.support.servers import completion, mock_server


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_win(runs, data):
    k = data.draw(st.integers(1, len(runs)))
    assert pass_at(k, sum(runs), len(runs)) == pytest.approx(fmean(map(any, combinations(runs, k))))


@given(st.lists(st.booleans(), min_size=1, max_size=200))
def test_with_one_run_the_interval_is_scipy_s_wilson(wins):
    expected = tuple(stats.binomtest(sum(wins), len(wins)).proportion_ci(method="wilson"))
    assert rate_interval([float(won) for won in wins]) == pytest.approx(expected)
    assert success_interval(sum(wins), len(wins)) == pytest.approx(expected)


def test_the_effective_size_by_hand():
    """The rates' variance is 1/8, half that of a fair coin, so 4 tasks count as 8 flips."""
    eight = tuple(stats.binomtest(4, 8).proportion_ci(method="wilson"))
    assert rate_interval([0, 0.5, 0.5, 1], tries=4) == pytest.approx(eight)
    assert rate_interval([0.5] * 4, tries=2) == pytest.approx(eight)
    assert rate_interval([0.0, 1.0] * 4, tries=5) == pytest.approx(eight)


@pytest.mark.parametrize("shape", [(0.3, 0.3), (2, 5), (50, 50), (9, 1)])
@pytest.mark.parametrize("k", [1, 3])
def test_intervals_cover_the_true_rate(shape, k):
    rng, runs = np.random.default_rng(0), 4
    truth = 1 - stats.beta(*shape[::-1]).moment(k)
    samples = rng.binomial(runs, rng.beta(*shape, size=(600, 40)))
    intervals = [rate_interval([pass_at(k, wins, runs) for wins in tasks.tolist()], runs / k) for tasks in samples]
    assert fmean(low <= truth <= high for low, high in intervals) > 0.92


def test_a_paired_difference_is_scipy_s_and_a_few_tasks_are_never_clear():
    first, second = np.random.default_rng(0).random((2, 30)).tolist()
    assert paired_difference(first, second)[1:] == pytest.approx(stats.ttest_rel(first, second).confidence_interval())
    assert [is_clear([1] * count, [0] * count) for count in (5, 6)] == [False, True]
    assert not is_clear([1, 0] * 20, [0, 1] * 20) and not is_clear([1] * 9, [1] * 9)


@pytest.fixture
def two_models(tmp_path, monkeypatch):
    """`hasty` is right only at first, and `slow` only when asked to check. Neither can do the `hard` sums."""
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"{n}+0?", "answer": n, "kind": "hard" if n > 15 else "easy"} for n in range(1, 21)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, [*rows, rows[0]])))
    harnesses = {"plain": {}, "[b]checked": {"check_before_finishing": True}}
    recipe = {"model": {"name": "none"}, "env": {"name": "prompts", "tasks": "sums.jsonl", "held_out": 1.0}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe | {"eval": {"harnesses": harnesses}}))
    requests, down = [], set()

    def answer(path, body):
        request = json.loads(body)
        users = [message["content"] for message in request["messages"] if message["role"] == "user"]
        if users == ["Say OK."]:
            return completion("OK") if request["model"] in ("hasty", "slow") else (404, {})
        requests.append(request)
        number = int(re.match(r"\d+", users[0])[0])
        if number in down:
            return 400, {"error": {"message": "down"}}
        return completion(str(number if number <= 15 and (request["model"] == "slow") == (len(users) > 1) else 0))

    with mock_server(answer) as address:
        yield [f"{address}/v1#hasty", "--recipe", "r.yaml", "--against", f"{address}/v1#slow"], requests, down


def compared(*arguments):
    result = command("eval", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["comparison"]


@pytest.mark.slow
def test_a_grid_says_when_the_ranking_flips(two_models):
    arguments, requests, _ = two_models
    hasty, slow = arguments[0], arguments[-1]
    result = compared(*arguments, "eval.runs=2", "eval.temperature=1.0")
    assert [(cell["model"], cell["harness"], cell["pass"]["2"]["success"]) for cell in result["cells"]] == [
        (hasty, "plain", 0.75),
        (hasty, "[b]checked", 0),
        (slow, "plain", 0),
        (slow, "[b]checked", 0.75),
    ]
    assert {kind: own["success"] for kind, own in result["cells"][0]["kinds"].items()} == {"easy": 1, "hard": 0}
    assert [row["success"]["mean"] for row in result["differences"]] == [-0.75, 0.75, -0.75, 0.75]
    assert result["flips"] == [{"split": "seen", "ahead": {"plain": hasty, "[b]checked": slow}, "clear": True}]
    seeds = [{r["seed"] for r in requests if r["model"] == name} for name in ("hasty", "slow")]
    assert seeds[0] == seeds[1] and len(seeds[0]) == 20 * 2 * 2

    shown = command("eval", *arguments, "eval.runs=2", "eval.temperature=1.0").stdout
    assert f"{slow} is ahead under '[b]checked'" in shown and "Pass@2" in shown and "[b]" in shown.partition("flips")[0]


@pytest.mark.slow
def test_it_resumes_and_plays_again_only_what_failed_or_changed(two_models):
    arguments, requests, down = two_models
    down.add(3)
    assert [cell["failed"] for cell in compared(*arguments)["cells"]] == [1] * 4
    down.clear(), requests.clear()
    whole = compared(*arguments)
    assert len(requests) == 6 and whole["cells"][0]["pass"]["1"]["tasks"] == 20
    down.add(3)
    compared(*arguments)
    assert len(requests) > 6 + 4 * 19  # That one was finished, and the endpoint may have another model by now.
    down.clear(), requests.clear()
    compared(*arguments, "eval.harnesses.plain.nudge_after=2")
    assert len(requests) == 2 + 2 + 2 * 20


def test_a_wrong_last_target_is_found_before_the_first_plays(two_models):
    arguments, requests, _ = two_models
    result = command("eval", *arguments, "--against", arguments[0] + "y")
    assert (result.exit_code, requests) == (2, []) and "no model 'hastyy'" in result.output


def test_a_run_s_stages_another_model_and_an_ablation(tiny_run, apprentice, tmp_path):
    overrides = ["eval.ablate=true", "eval.models=[sft, grpo]", "eval.tasks.unseen=0"]
    result = localrl.evaluate(tiny_run, overrides, against=[apprentice], out=tmp_path)["comparison"]
    cells = {(cell["model"], cell["harness"]): cell for cell in result["cells"]}
    scores, final = json.loads((tiny_run / "summary.json").read_text())["eval"], tiny_run / "grpo/experience.json"
    scores["sft"] = localrl.evaluate(tiny_run / "sft/adapter", [f"harness.experience_file={final}"])["sft"]
    for name, stage in ((f"{tiny_run}:sft", "sft"), (f"{tiny_run}:grpo", "grpo"), (str(apprentice), "base")):
        own = cells[name, "own"]
        assert (own["pass"]["1"]["success"], own["tokens"]) == (scores[stage]["success"], scores[stage]["tokens"])
    worth = {row["action"]: row["success"]["mean"] for row in result["ablation"] if row["model"].endswith(":sft")}
    success = {name: cell["pass"]["1"]["success"] for (model, name), cell in cells.items() if model.endswith(":sft")}
    assert list(worth) == ["track", "commit", "recall", "note"]
    assert worth == {action: success["own"] - success[f"own without {action}"] for action in worth}
    (saved,) = (tmp_path / "episodes" / cells[f"{tiny_run}:sft", "own without recall"]["folder"]).iterdir()
    assert not any(turn.harness and turn.action.name == "recall" for e in read_episodes(saved) for turn in e.turns)


def test_a_harness_can_go_without_the_run_s_experience(tiny_recipe, tiny_run, tmp_path):
    harnesses = "eval={tasks: 1, models: [sft], harnesses: {trained: {}, none: {experience_file: null}}}"
    result = localrl.run(tiny_recipe, [harnesses], shutil.copytree(tiny_run, tmp_path / "run"))["comparison"]
    assert [one["experience_digest"] == Experience().digest for one in result["harnesses"].values()] == [False, True]


def test_new_weights_are_not_given_old_results(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")

    def folders():
        result = localrl.evaluate(run, ["eval.harnesses.own={}", "eval.tasks=1", "eval.models=[sft, grpo]"])
        return [cell["folder"] for cell in result["comparison"]["cells"] if cell["split"] == "seen"]

    sft, grpo = folders()
    shutil.copy(run / "sft/adapter/adapter_model.safetensors", run / "grpo/adapter")
    assert sft != grpo and folders() == [sft, sft]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("eval.runs=3", "eval.temperature"),
        ("eval.harnesses.a.windw=3", "eval.harnesses.a.*window"),
        ("eval.harnesses.a.older=shorten", "needs a window"),
        ("eval.harnesses.a.verify.by=adapter", "no distilled verifier"),
        ("eval.harnesses.a.experience_file=none.md", "no file"),
        ("harness.attempts.best_of=2", "needs a verifier"),
        ("harness.verify={by: endpoint}", "needs an endpoint"),
        ("eval={ablate: true, harnesses: {bare: {mode: 'off'}}}", "'bare', which has none"),
    ],
)
def test_a_bad_comparison_is_refused_before_any_training(tiny_recipe, tmp_path, override, cause):
    with pytest.raises(InputError, match=cause):
        localrl.run(tiny_recipe, [override], tmp_path)
    assert not (tmp_path / "episodes").exists()
