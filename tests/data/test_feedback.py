"""Feedback decides which replies of a served log are learned."""

import json

import pytest

import localrl
from localrl.commands.improve.selection import select
from localrl.data.corpus import Corpus
from localrl.data.demand import Predictor
from localrl.data.routing import outcomes_in
from localrl.recipe.sft import SftSettings
from tests.support import commands
from tests.support.serving import BASH, going_on, in_turn, said, served_script


def learned(source):
    corpus = Corpus(SftSettings(data=[str(source)]))
    return [reply["content"] for conversation in corpus for _, reply in conversation.exchanges]


def rate(server, reply, score):
    if score is not None:
        server.client.post("/feedback", body={"id": reply.id, "score": score}, cast_to=object)


def log_of(folder, *conversations):
    """Each conversation gives the feedback on its turns by name, and a turn's reply is its name."""
    with served_script(lambda request: said(request["messages"][-1]["content"]), log=folder) as server:
        for scores in conversations:
            messages, reply = [], None
            for name, score in scores.items():
                messages = going_on(messages, reply, name) if reply else name
                rate(server, reply := server.ask(messages), score)
    return folder


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    mixed = {"wrong": 0, "unrated": None, "right": 1, "poor": 0.2}
    return log_of(tmp_path_factory.mktemp("log"), {"failed": 0}, mixed, {"alone": None})


@pytest.mark.slow
def test_a_reply_that_failed_is_never_learned_and_is_counted(log, tmp_path):
    report = localrl.convert_data(log, tmp_path / "converted.jsonl")
    assert learned(log) == learned(tmp_path / "converted.jsonl") == ["unrated", "right", "alone"]
    assert (report["replies"], report["rejected"]) == (3, [])
    assert [count for note, count in report["notes"].items() if "failed" in note] == [3]
    assert sorted(turn.score for turn in outcomes_in([str(log)])) == [0, 0, 0.2, 1]


def test_data_in_which_all_failed_is_refused_before_training(tmp_path):
    row = {"prompt": "Two and two?", "completion": "Five.", "localrl": {"score": 0}}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(localrl.InputError, match="feedback on every reply"):
        learned(tmp_path / "rows.jsonl")


def test_a_step_that_failed_is_not_learned_with_the_turn_that_ended_well(tmp_path):
    with served_script(in_turn(said("Oops.", ("bash", {"command": "ls"})), said("Done.")), log=tmp_path) as server:
        rate(server, first := server.ask("Go.", tools=[BASH]), 0)
        rate(server, server.ask(going_on("Go.", first, "Nothing."), tools=[BASH]), 1)
    assert learned(tmp_path) == ["Done."]


def test_a_round_learns_only_the_turns_that_succeeded(log, tmp_path):
    localrl.gate_data(log, tmp_path / "gated", ["gates.require_goal=true"])
    kept, data = tmp_path / "gated/kept.jsonl", tmp_path / "data.jsonl"
    select(kept, {"any": 1}, 10, lambda transcript: "", Predictor.load(None), 0, data)
    assert learned(data) == ["right"]


def test_the_gates_own_pass_score_stands(log, tmp_path):
    localrl.gate_data(log, tmp_path / "gated", ["gates.pass_score=0.1"])
    assert "poor" in learned(tmp_path / "gated/kept.jsonl")


def test_a_failed_reply_is_not_shown_as_learned(log, apprentice):
    shown = commands.localrl("data", "show", log, "--model", apprentice)
    assert shown.exit_code == 0 and "Sequence" not in shown.stdout and "failed" in shown.stderr
