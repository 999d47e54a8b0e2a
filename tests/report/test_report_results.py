"""The verdict, the count of wasted calls and the choice of a build, for runs whose episodes are written here."""

import json
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest

from localrl.export.card import card_text
from localrl.recipe.loading import load_recipe
from localrl.report import builds, curves
from localrl.report.charts import Series, chart
from localrl.report.page import RunAnalysis
from localrl.report.reading import read_run
from tests.support.written_runs import (
    ACT,
    CUT_OFF,
    INVALID,
    USELESS,
    build,
    played,
    quickstart,
    write_run,
)


@pytest.fixture
def said(tmp_path):
    return lambda models, **more: " ".join(RunAnalysis.of(read_run(write_run(tmp_path, models, **more), "run")).verdict)


@pytest.fixture
def exported(tmp_path):
    return lambda *entries: read_run(write_run(tmp_path, {}, entries), "run")


def test_the_verdict_on_a_run_like_the_quickstart(said):
    assert said(quickstart()) == (
        "GRPO wins 100% of 120 seen tasks, against 100% for SFT: no clear difference. "
        "It wins 33.3% of 24 unseen tasks, against 20.8% for SFT: no clear difference. "
        "It does much worse on unseen tasks, by 67 points. "
        "On seen tasks it makes 1.00 harness calls an episode, where 0.77 are needed: clearly fewer than SFT's 3.00. "
        "On unseen tasks it makes 1.12: clearly fewer than SFT's 3.00. "
        "Wasted calls: 30 of 120 on seen tasks and 7 of 27 on unseen tasks. "
        "Base's 0% comes from cut-off replies: 100% of them reached the limit of 10 tokens (`agent.max_reply_tokens`)."
    )


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [(5, 30, "clearly better"), (30, 5, "clearly worse"), (20, 22, "no clear difference")],
)
def test_the_verdict_says_whether_a_difference_is_clear(said, before, after, words):
    wins = {"sft": before, "grpo": after}
    text = said({model: {"seen": played(n, "won", ACT) + played(40 - n, "lost", ACT)} for model, n in wins.items()})
    assert text.endswith(f"for SFT: {words}.")


@pytest.mark.parametrize(
    ("won", "lost", "words"),
    [(90, 10, "100 unseen tasks."), (50, 50, "by 50 points."), (3, 1, "with so few tasks that may be chance.")],
)
def test_a_much_lower_unseen_score_is_said(said, won, lost, words):
    splits = {"seen": played(20, "won", ACT), "unseen": played(won, "won", ACT) + played(lost, "lost", ACT)}
    assert said({"grpo": splits}).endswith(words)


@pytest.mark.parametrize(
    ("episodes", "cause"),
    [
        (played(20, "stuck", CUT_OFF, CUT_OFF, INVALID), "cut-off replies: 67%"),
        (played(20, "stuck", CUT_OFF, INVALID, INVALID), "invalid replies: 100%"),
        (played(20, "out_of_steps", CUT_OFF, ACT, ACT), ""),
        (played(15, "stuck", CUT_OFF) + played(5, "won", ACT), ""),
    ],
    ids=["cut off", "invalid", "played and lost", "won some"],
)
def test_bad_replies_are_blamed_only_for_a_score_near_zero_that_they_explain(said, episodes, cause):
    blamed = said({"base": {"seen": episodes}}).partition("Base's 0% comes from ")[2]
    assert blamed.partition(" of them")[0] == cause


def test_where_nothing_can_be_won_the_verdict_goes_by_grades(said):
    grades = {"base": 0.25, "grpo": 0.5}
    models = {model: {"seen": [replace(played(1, "lost", ACT)[0], grade=grade)]} for model, grade in grades.items()}
    text = said(models, env={"name": "prompts"}, grpo={"rewards": {"brevity": {}}})
    assert "0%" not in text and "mean score on seen tasks is 0.5, against 0.25 for Base" in text


def test_an_older_run_counts_the_waste_that_needs_no_hindsight(tmp_path):
    models = quickstart()
    models["grpo"]["unseen"][-1:] = played(1, "failed", USELESS)
    path = write_run(tmp_path, models) / "episodes/eval-grpo.jsonl"
    episodes = [json.loads(line) for line in path.read_text().splitlines()]
    for turn in (turn for episode in episodes for turn in episode["turns"]):
        del turn["value"], turn["needless"]
    path.write_text("".join(json.dumps(episode) + "\n" for episode in episodes))
    text = " ".join(RunAnalysis.of(read_run(tmp_path, "run")).verdict)
    assert "28 of 120 on seen tasks and 3 of 26 on unseen tasks. None was measured in hindsight" in text
    path.unlink()
    assert "asted" not in " ".join(RunAnalysis.of(read_run(tmp_path, "run")).verdict)


def test_needless_calls_are_charted_at_the_steps_that_had_a_win(exported):
    (drawn,) = (one for one in curves.of_run(exported()) if one.title == "Needless calls")
    assert (len(drawn.tips), drawn.tips[0][2]) == (19, "Step 2\nneedless calls: 2")


def test_every_place_in_a_chart_belongs_to_the_nearest_step():
    drawn = chart("", "", [Series("a", "", [(0, 1), (10, 1)]), Series("b", "", [(2, 1)])])
    assert [(left, left + width) for left, width, _ in drawn.tips] == [(-3, 10), (10, 60), (60, 103)]


@pytest.mark.parametrize(
    ("entries", "path"),
    [
        ([build("merged", bytes=10**9), build("gguf-q4_0", bytes=1), build("gguf-q8_0")], "export/gguf/gguf-q8_0.gguf"),
        ([build("merged"), build("gguf-q8_0", ok=False)], "export/merged"),
        ([build("fp8"), build("gguf-q8_0", ok=None)], "export/fp8"),
        ([build("gguf-q8_0", adapter_digest="old"), build("merged")], "export/merged"),
        ([build("merged"), build("merged", ok=False, path=None)], "grpo/adapter"),
        ([build("merged", path="../sft")], "grpo/adapter"),
        ([], "grpo/adapter"),
    ],
    ids=["largest GGUF", "failed", "unchecked", "outdated", "failed later", "outside the export", "no export"],
)
def test_which_build_is_recommended(exported, entries, path):
    assert builds.recommended(exported(*entries)).path == path


def test_no_command_runs_a_build_that_failed_or_is_gone(exported, tmp_path):
    run = exported(build("merged"), build("gguf-q8_0", ok=False), build("ollama", gguf="gguf-q8_0"))
    assert list(builds.runtime_commands(run)) == ["merged"]
    (tmp_path / "export/merged").rmdir()
    assert (builds.runtime_commands(run), builds.recommended(run).path) == ({}, "grpo/adapter")


def test_an_unchecked_build_is_called_so_and_its_path_is_quoted(exported):
    run = exported(build("gguf-q8_0", ok=None, path="gguf/it's $mine.gguf"))
    usage = builds.recommended(run)
    assert "not been checked" in usage.why
    for command in (usage.serve, usage.play, *builds.runtime_commands(run).values()):
        assert "export/gguf/it's $mine.gguf" in shlex.split(command)


def test_paths_start_from_an_improve_folder(tmp_path):
    write_run(tmp_path / "rounds/001/run", {}, [build("merged")])
    (tmp_path / "improve.json").write_text(json.dumps({"format": 1, "best": "rounds/001/run"}))
    assert builds.recommended(read_run(tmp_path, "run")).serve == "localrl serve rounds/001/run/export/merged"


def test_the_commands_for_other_runtimes_are_the_model_cards(exported):
    entries = [build("merged"), build("gguf-q8_0"), build("ollama", gguf="gguf-q8_0")]
    experience = SimpleNamespace(scaffolds={})
    recipe = load_recipe("quickstart")
    source = SimpleNamespace(
        recipe=recipe, max_length=recipe.model.max_length, engine=None, stage="", scores={}, experience=experience
    )
    in_card = card_text(source, entries).split("```sh\n")[1].split("```")[0].splitlines()
    ours = builds.runtime_commands(exported(*entries)).values()
    assert sorted(command.replace(" export/", " ") for command in ours) == sorted(in_card)
