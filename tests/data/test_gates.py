"""The quality gates, on planted defects and on public data."""

import json
import threading
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localrl
from localrl.data.gates.overlap import Overlap
from localrl.data.gates.structure import examine
from localrl.data.gates.verdicts import CHECKS
from localrl.data.transcripts import transcript_of
from localrl.rows.row import Row
from tests.support import commands
from tests.support.playing import household_engine
from tests.support.servers import completion, mock_server
from tests.support.serving import BASH

STORY = " ".join(f"word{number}" for number in range(120))


def user(text):
    return {"role": "user", "content": text}


def reply(text=""):
    return {"role": "assistant", "content": text}


def call(id, name="bash", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return reply() | {"tool_calls": [{"id": id, "type": "function", "function": function}]}


def result(id, text="ok"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def sound(topic):
    return [user(f"Please look into {topic}."), call("a", command=topic), result("a"), reply(f"{topic} is fine.")]


def gate(tmp_path, rows, *overrides, **options):
    rows = [row if isinstance(row, dict) else {"messages": row, "tools": [BASH]} for row in rows]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    report = localrl.gate_data(tmp_path / "rows.jsonl", tmp_path / "out", overrides, **options)
    verdicts, kept = (
        list(map(json.loads, (tmp_path / "out" / name).read_text().splitlines()))
        for name in ("verdicts.jsonl", "kept.jsonl")
    )
    assert (len(verdicts), len(kept)) == (len(rows), report["kept"])
    return verdicts, kept


def judge(decide):
    """`decide(record)` gives what differs from six passes, or else the judge's own text."""

    def answer(path, body):
        question = json.loads(body)["messages"][-1]["content"]
        decided = {} if question == "Say OK." else decide(question)
        if isinstance(decided, str):
            return completion(decided)
        if "Divide the conversation" in question:
            runs = decided.get("runs", [{"start": 1, "scene": "ops", "goal": "Look.", "outcome": "reached"}])
            return completion(json.dumps({"runs": runs}))
        checks = {name: {"reason": "Seen.", "result": decided.get(name, "Pass")} for name in CHECKS}
        return completion(f"```json\n{json.dumps(checks)}\n```")

    return mock_server(answer)


@pytest.mark.slow
def test_each_planted_defect_is_caught_by_the_right_gate(tmp_path):
    env, released = household_engine().spec.env, threading.Event()
    leaked, trained = (env.start(env.tasks(split)[0]).opening for split in ("seen", "train"))
    planted = {
        "sound": [user(STORY), reply(STORY[::-1])],
        "orphan": [user("Orphan here."), result("a"), reply("So.")],
        "wrong id": [user("Wrong id here."), call("a", command="x"), result("b"), reply("So.")],
        "repeated": [*sound("disks"), user("Again."), call("a", command="y"), result("a"), reply("Fine.")],
        "unfinished": sound("fans")[:3],
        "unanswered": [user("Anyone there?")],
        "near": [user(STORY.replace("word60 ", "changed ").upper()), reply(STORY[::-1] + " Bye.")],
        "leak": [user(f"Here is a job. {leaked.lower()} Be quick."), reply("go desk")],
        "training task": [user(trained), reply("go bed")],
        "slow": sound("glaciers"),
    }

    def decide(question):
        if "glaciers" in question:
            released.wait(30)
        return {}

    with judge(decide) as address:
        settings = f"gates.judge={{base_url: '{address}', model: arbiter, timeout: 1}}"
        verdicts, _ = gate(tmp_path, list(planted.values()), settings, "gates.keep_partial=false", recipe="quickstart")
        released.set()
    found = {name: (one["gate"], one["structure"]["defect"]) for name, one in zip(planted, verdicts, strict=True)}
    assert found == {
        "sound": (None, ""),
        "orphan": ("structure", "orphan result"),
        "wrong id": ("structure", "orphan result"),
        "repeated": ("structure", "repeated call id"),
        "unfinished": ("structure", "unfinished turn"),
        "unanswered": ("structure", "unfinished turn"),
        "near": ("duplicate", ""),
        "leak": ("overlap", ""),
        "training task": (None, ""),
        "slow": ("meaning", ""),
    }
    assert all(one["reason"] for one in verdicts if one["gate"]) and "timed out" in verdicts[-1]["reason"]
    assert [finding["result"] for finding in verdicts[-1]["meaning"]["goal"]] == ["not evaluated"]
    assert [finding["by"] for finding in verdicts[0]["meaning"]["goal"]] == ["rule", "model-labelled"]
    assert (verdicts[0]["judge"], verdicts[0]["labels"][0]["by"]) == ("arbiter", "model-labelled")


def test_the_sound_start_of_a_conversation_is_kept(tmp_path):
    verdicts, kept = gate(
        tmp_path, [[*sound("disks"), user("More."), result("z"), reply("Made up.")], [user("x"), result("a")]]
    )
    assert [one["structure"]["outcome"] for one in verdicts] == ["partly usable", "quarantined"]
    assert kept[0]["messages"][-1]["content"] == "disks is fine."


def test_rules_find_what_needs_no_judge(tmp_path):
    def repeating(times, text):
        steps = [m for n in range(times) for m in (call(f"c{n}", command="make"), result(f"c{n}", text))]
        return [user(f"Build it {times} {text}"), *steps, reply("Over.")]

    rows = [
        [user("Unknown."), call("a", "rm"), result("a"), reply("So.")],
        [user("Missing."), call("a"), result("a"), reply("So.")],
        repeating(3, "Error: no rule"),
        repeating(4, "waiting"),
        {"messages": sound("lost"), "localrl": {"score": 0}},
        repeating(2, "Error: busy"),
        {"messages": sound("lost"), "localrl": {"score": 1}},
    ]
    verdicts, _ = gate(tmp_path, rows)
    reasons = [one["reason"].partition(" ")[0] for one in verdicts]
    assert reasons == ["tool_use", "tool_use", "recovery", "termination", "goal", "", ""]
    assert verdicts[5]["meaning"]["recovery"][0]["result"] == "warn"


def test_a_judge_can_fail_but_never_overrule_and_its_silence_is_no_pass(tmp_path):
    runs = [
        {"start": start, "scene": "ops", "goal": "Look.", "outcome": end}
        for start, end in ((1, "failed"), (5, "reached"))
    ]
    answers = {
        "invented": {"evidence": "fail"},
        "mumbling": "Looks good to me.",
        "partial": json.dumps({"goal": {"result": "pass"}}),
        "idle": dict.fromkeys(CHECKS, "not_evaluated"),
        "unlabelled": {"runs": [runs[0] | {"start": 99}]},
        "twofold": {"runs": runs},
    }
    rows = [[*sound(topic), user("Next."), reply("Done.")] for topic in answers]
    with judge(lambda question: next(answers[topic] for topic in answers if f"into {topic}" in question)) as address:
        rows.append([user("Unknown."), call("a", "rm"), result("a"), reply("So.")])
        verdicts, (kept,) = gate(tmp_path, rows, f"gates.judge={{base_url: '{address}', model: m}}")
    assert [one["gate"] for one in verdicts] == [*["meaning"] * 4, "labels", None, "meaning"]
    assert verdicts[0]["reason"] == "evidence (model-labelled): Seen."
    assert [m.get("weight", 1) for m in kept["messages"] if m["role"] == "assistant"] == [0, 0, 1]


def test_rows_of_one_template_are_no_duplicates(tmp_path):
    rows = [[user(f"{STORY}\nThe task is number {number}."), reply("look")] for number in range(8)]
    verdicts, _ = gate(tmp_path, [*rows, [user(f"{STORY}\nThe task is number 3!"), reply("Look.")]])
    assert [one["gate"] for one in verdicts] == [None] * 8 + ["duplicate"]


def test_another_task_in_the_same_room_is_no_leak():
    overlap = Overlap({"a": f"{STORY}\nYour task is to: put a mug in desk.", "b": "Why?"}, 0.8)
    assert not overlap.leak_in([user(f"{STORY}\nYour task is to: put a pen in desk."), user("Why is that?")])
    assert "task a" in overlap.leak_in([user(f"Welcome!\n{STORY} YOUR TASK IS TO put a mug in desk")])
    assert "task b" in overlap.leak_in([user("why")])


MESSAGES = [user("u"), reply("r"), call("a"), call("b"), result("a"), result("b")]


@given(st.lists(st.sampled_from(MESSAGES), max_size=7))
def test_what_the_first_gate_calls_sound_can_be_read_and_has_no_defect_but_its_end(messages):
    messages = [user("start"), *deepcopy(messages)]
    if (found := examine(messages)).sound:
        assert examine(messages[: found.sound], is_over=True).outcome == "whole"
        assert transcript_of(Row("file", 1, messages[: found.sound])).messages


@pytest.mark.slow
def test_public_data_loses_only_its_true_duplicates(public_data, tmp_path):
    options = ["--out", tmp_path / "out", "--keep-out", public_data / "coding/HumanEval.jsonl", "--json"]
    report = json.loads(commands.localrl("data", "gate", public_data / "sft", *options).stdout)
    rows = json.loads((public_data / "sft/sharegpt_glaive_toolcall.json").read_text())
    repeats = len(rows) - len({json.dumps(row) for row in rows})
    assert (report["rows"] - report["kept"], report["rejected_by"]["duplicate"]) == (repeats, repeats)
    assert (report["evaluation_tasks"], "unanswered call" in report["defects"]) == (164, False)
    checked = localrl.check_data(tmp_path / "out/kept.jsonl")
    assert (checked["conversations"], checked["rejected"]) == (report["kept"], [])


def test_a_leaked_coding_task_is_found_inside_another_prompt(public_data, tmp_path):
    task = json.loads((public_data / "coding/HumanEval.jsonl").read_text().splitlines()[7])
    rows = [[user(f"Complete this:\n```python\n{task['prompt']}```"), reply(task["canonical_solution"])]]
    (verdict,), _ = gate(tmp_path, rows, keep_out=public_data / "coding/HumanEval.jsonl")
    assert verdict["reason"].endswith("HumanEval.jsonl, row 8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "."], "already exists"),
        (["--out", "new", "gates.similar=1"], "gates.similarity"),
        (["--out", "new", "--keep-out", "no"], "no file"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": sound("x")}))
    outcome = commands.localrl("data", "gate", "rows.jsonl", *arguments)
    assert (outcome.exit_code, cause in outcome.stderr, len(list(tmp_path.iterdir()))) == (2, True, 1)


def test_tasks_of_one_form_are_told_apart_by_what_differs():
    tasks = {f"a{n}": f"I want my money back for order {n}." for n in range(20)}
    tasks |= {f"b{n}": f"Translate this into French.\nGood {word}" for n, word in enumerate("abcdefghijklmnopqrst")}
    overlap = Overlap(tasks | {f"c{n}": "Go on." for n in range(9)}, 0.8)
    for text in ("I want my money back for order 99.", "Translate this into French.\nGood luck", "Go on."):
        assert not overlap.leak_in([user(text)])
    assert "a7" in overlap.leak_in([user("Hi. I want my money back for order 7, please.")])
    assert "b1" in overlap.leak_in([user("In French? Good b")])


def test_of_two_copies_the_one_with_feedback_decides(tmp_path):
    rows = [
        row
        for topic, score in (("bad", 0), ("good", 1))
        for row in (sound(topic), {"messages": sound(topic), "localrl": {"score": score}})
    ]
    verdicts, _ = gate(tmp_path, rows, "gates.require_goal=true")
    assert [one["gate"] for one in verdicts] == ["duplicate", "meaning", "duplicate", None]


@pytest.mark.slow
@pytest.mark.parametrize("useless", ["?", '{"goal": "fine"}'])
def test_a_judge_that_falls_silent_stops_the_run_and_its_good_answers_are_kept(tmp_path, useless):
    asked, rows = [], [sound(f"topic{number} " * 3) for number in range(40)]
    with judge(
        lambda question: asked.append(question) or ({} if works or "topic0 " in question else useless)
    ) as address:
        settings, works = f"gates.judge={{base_url: '{address}', model: m}}", False
        with pytest.raises(localrl.RunError, match="in a row"):
            gate(tmp_path, rows, settings)
        works = True
        assert len(gate(tmp_path, rows, settings)[1]) == 40
    assert sum("topic0 " in question for question in asked) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "rows.jsonl"]
