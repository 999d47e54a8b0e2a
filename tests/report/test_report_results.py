"""The verdict, the count of wasted calls and the choice of a build, for runs whose episodes are written here."""

import json
import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest

from localrl.evaluation.intervals import success_interval
from localrl.evaluation.scores import behaviour
from localrl.export.card import card_text
from localrl.recipe.loading import load_recipe
from localrl.records import Action, Episode, Task, Turn
from localrl.report import builds, curves
from localrl.report.charts import Series, chart
from localrl.report.page import RunAnalysis
from localrl.report.reading import read_run
from localrl.runs.logs import write_episodes

ACT = Turn({"content": "take egg"}, Action.command("take egg"), "You take the egg.")
CALL = Turn({"content": "recall egg"}, Action.harness_call("recall", "egg"), "egg is at drawer", harness=True)
USEFUL, NEEDLESS = replace(CALL, value=3.0), replace(CALL, value=0.02, needless=True)
USELESS = replace(CALL, useless=True)
INVALID = Turn({"content": "Sure! To heat an egg, you"}, None, "That is no command.", valid=False)
CUT_OFF = replace(INVALID, cut_off=True)


def played(count, ending, *turns, needed=None):
    return [Episode(Task("", "heat", needed), 8, opening="Heat the egg.", turns=list(turns), ending=ending)] * count


def quickstart():
    """By model and split. GRPO makes fewer calls than SFT in all 144 tasks, and wastes 28 + 2 and 3 + 4 of them."""
    return {
        "base": {
            "seen": played(28, "stuck", CUT_OFF, needed=0) + played(92, "stuck", CUT_OFF, needed=1),
            "unseen": played(24, "stuck", CUT_OFF),
        },
        "sft": {
            "seen": played(28, "won", CALL, CALL, USELESS, ACT, needed=0)
            + played(92, "won", CALL, CALL, CALL, ACT, needed=1),
            "unseen": played(5, "won", CALL, CALL, CALL, ACT) + played(19, "lost", CALL, CALL, CALL, ACT),
        },
        "grpo": {
            "seen": played(28, "won", NEEDLESS, ACT, needed=0)
            + played(90, "won", USEFUL, ACT, needed=1)
            + played(2, "won", NEEDLESS, ACT, needed=1),
            "unseen": played(4, "won", NEEDLESS, ACT)
            + played(4, "won", USEFUL, ACT)
            + played(3, "lost", CALL, USELESS, ACT)
            + played(13, "lost", CALL, ACT),
        },
    }


def score(episodes):
    scored = [episode for episode in episodes if not episode.failed]
    needs = [episode.task.needed_calls for episode in scored]
    return behaviour(scored) | {
        "interval": success_interval(sum(episode.won for episode in scored), len(scored)),
        "needed_calls": None if None in needs else sum(needs) / len(needs),
        "outcomes": "".join("-" if episode.failed else str(int(episode.won)) for episode in episodes),
    }


def build(name, **changes):
    kind = name.partition("-")[0]
    entry = {"name": name, "format": kind, "path": f"gguf/{name}.gguf" if kind == "gguf" else name, "ok": True}
    return entry | {"bytes": 10**8, "kl": 0.001, "kl_base": 1.0, "top1": 1.0, "adapter_digest": "new"} | changes


def write_run(folder, models, exported=(), **sections):
    """A finished run of the quickstart's recipe, in which nothing was trained."""
    for name in ("episodes", "sft/adapter", "grpo/adapter", *(f"export/{b['path']}" for b in exported if b["path"])):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for model, splits in models.items():
        episodes = [
            replace(episode, task=replace(episode.task, id=f"{split}-{place}"))
            for split in splits
            for place, episode in enumerate(splits[split])
        ]
        write_episodes(folder / f"episodes/eval-{model}.jsonl", episodes)
    scores = {model: {"splits": {split: score(own[split]) for split in own}} for model, own in models.items()}
    summary = {"format": 1, "seconds": {}, "eval": scores, "export": {"builds": list(exported)}}
    step = {"format": 1, "stage": "grpo", "episodes": 36, "harness_calls": 2, "steps": 6, "flat_groups": 0.3}
    steps = [step | {"step": n, "success": n / 20} | ({"needless_calls": 4 / n} if n > 1 else {}) for n in range(1, 21)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in steps))
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "recipe.yaml").write_text(json.dumps(load_recipe("quickstart").model_dump() | sections))
    (folder / "run.json").touch()
    return folder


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
    subject = SimpleNamespace(recipe=load_recipe("quickstart"), engine=None, stage="", scores={}, experience=experience)
    in_card = card_text(subject, entries).split("```sh\n")[1].split("```")[0].splitlines()
    ours = builds.runtime_commands(exported(*entries)).values()
    assert sorted(command.replace(" export/", " ") for command in ours) == sorted(in_card)
