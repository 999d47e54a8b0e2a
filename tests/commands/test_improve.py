"""`localrl improve`, on a tiny model that has been taught to fail one kind of errand."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localrl
from localrl.commands.improve import rounds
from localrl.commands.improve.promotion import by_kind, decide
from localrl.commands.improve.rounds import validator_for
from localrl.files import digest
from localrl.harness.experience import Experience
from localrl.recipe.improving import ImproveSettings
from localrl.records import Task
from localrl.rollout.agents.expert import ExpertAgent
from localrl.rollout.task_order import allocate, quotas
from localrl.runs.logs import read_episodes
from tests.support import commands
from tests.support.playing import episode, household_engine
from tests.support.serving import served

RESULTS = st.dictionaries(
    st.text(max_size=3), st.tuples(st.integers(0, 50), st.integers(0, 50)), min_size=1, max_size=6
)


@pytest.mark.slow
@given(RESULTS, st.floats(0.01, 1), st.integers(0, 300))
def test_every_capability_keeps_its_floor_and_the_weaker_gets_more(results, floor, budget):
    results = {name: (wins, wins + losses) for name, (wins, losses) in results.items()}
    shares = allocate(results, floor)
    assert sum(shares.values()) == pytest.approx(1) and min(shares.values()) >= floor / len(shares)
    for name, (wins, tasks) in results.items():
        assert allocate(results | {name: (wins, tasks + 1)}, floor)[name] >= shares[name] - 1e-12
    counts = quotas(shares, budget)
    assert sum(counts.values()) == budget and (budget < len(counts) or min(counts.values()) >= 1)


def test_allocation_by_hand():
    assert allocate({"weak": (1, 8), "strong": (7, 8)}, 0.4) == pytest.approx({"weak": 0.68, "strong": 0.32})
    assert allocate({"weak": (0, 8), "strong": (8, 8)}, 1) == {"weak": 0.5, "strong": 0.5}


def played(**outcomes):
    marks = {"1": "won", "0": "lost", "-": "failed"}
    return [
        replace(episode(), task=Task("", kind), ending=marks[mark]) for kind, text in outcomes.items() for mark in text
    ]


@pytest.mark.parametrize(
    ("new", "promoted", "why"),
    [
        ({"a": "1111111000", "b": "1111111111"}, True, "won 7"),
        ({"a": "1111111110", "b": "1111111110"}, True, "lost 1"),
        ({"a": "1111111111", "b": "1111111100"}, False, "'b' fell by 20.0"),
        ({"a": "1100000000", "b": "1111111111"}, False, "no clear gain"),
        ({"a": "0000000000", "b": "1111111111"}, False, "no clear gain"),
        ({"a": "1111100000", "b": "-----11111"}, False, "lost 5"),
    ],
)
def test_promotion_needs_a_clear_gain_and_no_fall_past_the_margin(new, promoted, why):
    decision = decide(played(a="0" * 10, b="1" * 10), played(**new), ImproveSettings())
    assert (decision["promoted"], why in decision["reason"]) == (promoted, True)


def test_one_task_alone_is_no_fall_unless_the_margin_is_zero():
    old, new = played(a="0" * 10, b="111"), played(a="1" * 10, b="110")
    assert [decide(old, new, ImproveSettings(margin=margin))["promoted"] for margin in (0.1, 0)] == [True, False]


def test_with_no_validation_tasks_training_tasks_decide_and_held_out_ones_never(capsys):
    env = household_engine(houses=1, validation_tasks=0).spec.env
    validator = validator_for(env, None, 0)
    assert (validator.split, validator.tasks) == ("train", env.tasks("train"))
    assert "training tasks" in capsys.readouterr().err
    with pytest.raises(localrl.InputError, match="all are held out"):
        validator_for(SimpleNamespace(tasks=lambda split: [], usable=env.usable), None, 0)


@pytest.fixture(scope="module")
def recipe(apprentice, tmp_path_factory):
    """Its SFT is shown `heat` errands only by a teacher who takes them to the sink."""
    folder, engine = tmp_path_factory.mktemp("recipes"), household_engine(houses=1, validation_tasks=12)
    jobs = [(task, seed) for task in engine.spec.env.tasks("train") if task.kind == "heat" for seed in range(6)]
    won = [one for one in engine.play(jobs, ExpertAgent(engine.spec), Experience()) if one.won]
    rows = [json.dumps([*one.prompt, *(m for turn in one.turns for m in turn.messages)][:-3]) for one in won]
    (folder / "misled.jsonl").write_text("\n".join(row.replace("go stove", "go sink") for row in rows))
    fit = {"epochs": 4, "batch_size": 8, "accumulation": 1, "learning_rate": 4e-3}
    recipe = {
        "model": {"name": str(apprentice), "precision": "float32", "quantization": "none", "max_length": 512},
        "env": {"name": "household", "houses": 1, "validation_tasks": 12},
        "agent": {"max_reply_tokens": 8},
        "sft": {"demonstrations": 48, "mixture": {"heat": 0}, "data": "misled.jsonl"} | fit,
        "eval": {"tasks": {"seen": 12}},
        "improve": {"tasks": 48, "examples": 48, "expert": True, "significance": 0.3, "margin": 0.5} | fit,
    }
    recipe["improve"] |= {"curriculum": None, "epochs": 10}
    (folder / "weak.yaml").write_text(json.dumps(recipe))
    return folder / "weak.yaml"


@pytest.fixture(scope="module")
def improved(recipe, tmp_path_factory):
    return localrl.improve_model(recipe, out=tmp_path_factory.mktemp("runs") / "improved")


def copy_of(improved, tmp_path):
    return shutil.copytree(improved["path"], tmp_path / "copy")


@pytest.mark.slow
def test_a_round_moves_toward_the_weak_kind_and_is_promoted(improved):
    (first,), before, folder = improved["rounds"], improved["start"]["kinds"], Path(improved["path"])
    shown = {e.task.kind for path in (folder / "start/episodes").glob("demonstrations-*") for e in read_episodes(path)}
    assert shown == {"wash", "put", "cool"}
    assert before["heat"]["success"] == 0 and first["tasks"]["heat"] > 48 / 4
    assert min(first["learned_from"].values()) > 0 and first["scores"]["kinds"]["heat"]["success"] > 0.5
    assert (first["promoted"], improved["best"]) == (True, "rounds/001/run")
    assert sum(first["learned_from"].values()) + sum(first["left_out"].values()) == first["rows"]
    assert first["left_out"]["meaning"] > 0
    weights = json.loads((folder / "rounds/001/router.json").read_text())["weights"]
    assert weights["word:heat"] > max(weights["word:wash"], weights["word:cool"])


def test_validation_tasks_allocate_and_promote_and_are_not_played_for_data(improved):
    (first,), folder = improved["rounds"], Path(improved["path"])
    aside = household_engine(houses=1, validation_tasks=12).spec.env.tasks("validation")
    before, after = (read_episodes(folder / run / "promotion.jsonl") for run in ("start", first["run"]))
    assert [one.task for one in before] == [one.task for one in after] == aside
    assert (first["decided_on"], first["shares"]) == ("validation", allocate(by_kind(before), 0.4))
    assert first["gained"] - first["lost"] == sum(one.won for one in after) - sum(one.won for one in before)
    reported = read_episodes(folder / first["run"] / "episodes/eval-sft.jsonl")
    assert first["scores"]["success"] == sum(one.won for one in reported) / 12
    assert not {one.task for one in reported} & set(aside)
    data = (folder / "rounds/001/data.jsonl").read_text()
    assert '"weight": 0' not in data
    assert not any(json.dumps(one.opening) in data for one in (*before, *reported))


@pytest.mark.slow
def test_a_round_made_worse_is_not_promoted_and_earlier_models_stay(recipe, improved, tmp_path):
    folder = copy_of(improved, tmp_path)
    kept = [digest(folder / run / "sft/adapter") for run in ("start", "rounds/001/run")]
    result = commands.localrl(
        "improve", recipe, "improve.learning_rate=1", "improve.tasks=8", "--rounds", 2, "--out", folder
    )
    assert result.exit_code == 0 and result.stdout.strip().endswith("rounds/001/run")
    first, second = json.loads((folder / "improve.json").read_text())["rounds"]
    assert (second["promoted"], second["from"]) == (False, "rounds/001/run")
    assert json.loads((folder / second["run"] / "summary.json").read_text())["validation"]["sft"]["undone"]
    assert [digest(folder / run / "sft/adapter") for run in ("start", "rounds/001/run")] == kept
    assert improved["path"] not in (folder / "rounds/001/run/recipe.yaml").read_text()
    assert localrl.evaluate(folder.rename(tmp_path / "moved"))["sft"]["success"] == first["scores"]["success"]


@pytest.mark.slow
def test_a_stopped_round_resumes_without_gathering_again(recipe, improved, tmp_path, monkeypatch):
    folder, small = copy_of(improved, tmp_path), ["improve.tasks=8", "improve.epochs=1", "improve.curriculum={}"]
    for step in ("select", "decide"):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(rounds, step, lambda *arguments: 1 / 0)
            localrl.improve_model(recipe, small, folder, rounds=2)
        monkeypatch.setattr(rounds, "gather", None)
    trained = digest(folder / "rounds/002/run/sft")
    assert len(localrl.improve_model(recipe, small, folder, rounds=2)["rounds"]) == 2
    assert digest(folder / "rounds/002/run/sft") == trained
    with pytest.raises(localrl.InputError, match="comparable"):
        localrl.improve_model(recipe, ["eval.tasks.seen=5"], folder, rounds=3)


@pytest.mark.slow
def test_a_users_own_logs_are_learned_from_less_what_failed_or_leaked(recipe, improved, tmp_path, monkeypatch):
    folder, logs = copy_of(improved, tmp_path), tmp_path / "logs"
    leaked = read_episodes(folder / "start/episodes/eval-sft.jsonl")[0].opening
    asked = [
        ("House 77. Wash the mug.", 1),
        ("House 78. Heat the egg.", 0),
        ("House 79. Cool the jar.", None),
        (leaked, 1),
    ]
    with served(folder, log=logs) as server:
        for text, score in asked:
            body = {"id": server.ask(text).id, "score": score, "kind": text.split()[2].lower()}
            server.client.post("/feedback", body=body, cast_to=object)
    changes = [f"improve.logs={logs}", "improve.tasks=0", "gates.pass_score=0.9", "improve.epochs=1"]
    long = [{"role": "user", "content": "word " * 600}, {"role": "assistant", "content": "No."}]
    (logs / "long.jsonl").write_text(json.dumps({"messages": long, "localrl": {"score": 1}}))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # With other gates, which must not stay.
        patch.setattr(rounds._Loop, "_training", lambda *arguments: 1 / 0)
        localrl.improve_model(recipe, changes[:2], folder, rounds=2)
    last = localrl.improve_model(recipe, changes, folder, rounds=2)["rounds"][-1]
    assert +Counter(last["learned_from"]) == {"wash": 1}
    assert +Counter(last["left_out"]) == {"meaning": 2, "overlap": 1, "too_long": 1}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("improve=null", "no improve section"),
        ("eval=null", "needs an eval"),
        ("sft.mixture.putt=1", "Did you mean 'put'"),
        ("improve.logs=./missing", "no file or folder"),
        ("serve.pool.big.target=./missing.gguf", "no file or folder"),
        ("gates.judge={base_url: 'http://localhost', model: m, api_key_env: LOCALRL_UNSET}", "not set"),
    ],
)
def test_bad_input_is_refused_before_any_work(recipe, tmp_path, override, cause):
    result = commands.localrl("improve", recipe, override, "--out", tmp_path / "out")
    assert (result.exit_code, cause in result.stderr, (tmp_path / "out").exists()) == (2, True, False)
