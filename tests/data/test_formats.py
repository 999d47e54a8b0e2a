"""Each format reads back what was written in it, and no field is dropped in silence."""

import json
from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from localrl.chat.tool_calls import calls_in
from localrl.chat.wire import from_wire
from localrl.data.statistics import DataStatistics
from localrl.data.transcripts import Transcript, is_learned, read_transcripts
from localrl.records import Action
from tests.support.formats import TOOLS, WRITERS, claude_code, codex, openai

USER, ANSWER = {"role": "user", "content": "High tide?"}, {"role": "assistant", "content": "At two."}
CALL = {"name": "tide", "arguments": {"place": "Quay"}}
ACTION = Action(**CALL)
SEEDED = settings(
    max_examples=25, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        (tmp_path / "a.jsonl").write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        return list(read_transcripts(str(tmp_path / "a.jsonl")))

    return read


@pytest.fixture
def learned(read, tmp_path):
    """The texts of the replies that SFT would learn, and the notes as one text."""

    def learned(*rows):
        read(*rows)
        transcripts = list((statistics := DataStatistics()).read(str(tmp_path / "a.jsonl")))
        assert not statistics.rejected
        return [m["content"] for one in transcripts for m in one.messages if is_learned(m)], " ".join(statistics.notes)

    return learned


def meaning(transcript):
    return [(from_wire(one), is_learned(one)) for one in transcript.messages], transcript.tools


TEXT = st.text("ab 1\n\"'\\{}é雪", max_size=6).map(lambda text: f"x{text}y")
ARGUMENTS = st.fixed_dictionaries({}, optional={"place": TEXT | st.none(), "days": st.integers(0, 9)})
CALLS = st.lists(st.tuples(st.sampled_from(["tide", "wind"]), ARGUMENTS, TEXT), min_size=1, max_size=3)
STEPS = st.lists(st.tuples(st.just("") | TEXT, st.just("") | TEXT, CALLS), max_size=2)


@st.composite
def conversations(draw):
    ids, turns = count(), draw(st.lists(st.tuples(TEXT, STEPS, TEXT), min_size=1, max_size=2))
    return draw(TEXT), [
        (question, [(*said, [(f"c{next(ids)}", *call) for call in calls]) for *said, calls in steps], answer)
        for question, steps, answer in turns
    ]


@SEEDED
@given(conversations())
def test_a_conversation_reads_back_the_same_from_every_format(read, conversation):
    expected = [(from_wire(one), one["role"] == "assistant") for one in openai(*conversation)[0]["messages"]]
    for write in WRITERS:
        (found,) = read(*write(*conversation))
        assert isinstance(found, Transcript), (write.__name__, found.problem)
        assert meaning(found) == (expected, [] if write in (claude_code, codex) else TOOLS), write.__name__
        assert not [note for note in found.notes if "not used" in note], write.__name__


def objects_in(value):
    """All but those that are the user's own: arguments and their schemas."""
    if isinstance(value, dict):
        yield value
        own = {"arguments", "args", "parameters", "input_schema", *["input"] * (value.get("type") == "tool_use")}
        value = [inner for name, inner in value.items() if name not in own]
    for inner in value if isinstance(value, list) else ():
        yield from objects_in(inner)


def check_change(read, rows, changed, old, value=None):
    """Renames the field `old` of one object in the rows, or else adds a field."""
    (before,), original = read(*rows), dict(changed)
    changed["strange"] = changed.pop(old) if old else value
    found = read(*rows)
    changed.clear()
    changed.update(original)
    said = " ".join(" ".join(one.notes) if isinstance(one, Transcript) else one.problem for one in found)
    is_same = [isinstance(one, Transcript) and meaning(one) for one in found] == [meaning(before)]
    if old:
        assert is_same or "strange" in said or f"'{old}'" in said, (old, original)
    else:  # A summary is left out whole, and a tool's schema is kept whole.
        assert "strange" in said or changed.get("type") == "summary", original
        assert is_same or "description" in changed, original


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITERS)
@SEEDED
@given(conversation=conversations(), random=st.randoms(use_true_random=False))
def test_a_random_field_that_is_added_or_renamed_changes_nothing_or_is_named(read, write, conversation, random):
    rows = json.loads(json.dumps(write(*conversation)))
    changed = random.choice(list(objects_in(rows)))
    check_change(read, rows, changed, random.choice(list(changed)))
    check_change(read, rows, changed, None, random.choice(["words", 0, False, ["words"], {"a": 1}]))


@pytest.mark.parametrize("write", WRITERS)
def test_so_does_every_field_of_one_conversation(read, write):
    step = ("Hmm.", "Looking.", [("a", "tide", {"days": 1}, "two"), ("b", "wind", {}, "calm")])
    rows = json.loads(json.dumps(write("Be brief.", [("High tide?", [step], "At two.")])))
    for changed in list(objects_in(rows)):
        for old in [None, *changed]:
            check_change(read, rows, changed, old, "words")


@pytest.mark.parametrize(
    "verdict",
    [
        {"label": False},
        {"Label": "FALSE"},
        {"kto_tag": 0},
        {"reward": 0.0},
        {"reward": -3},
        {"resolved": False},
        {"weight": 0},
        {"rating": "bad"},
        {"score": 0.1},
        {"status": "incomplete"},
        {"label": True, "reward": 0},
    ],
    ids=str,
)
def test_a_row_that_is_labelled_bad_is_never_learned(learned, verdict):
    bad = {"messages": [USER, ANSWER | {"content": "Never."}]} | verdict
    replies, notes = learned(bad, {"prompt": "High tide?", "completion": "At two.", "label": True})
    assert replies == ["At two."]
    assert f"'{list(verdict)[-1].lower()}' is read as a failure" in notes


@pytest.mark.parametrize(
    "mask",
    [
        {"loss": False},
        {"loss_mask": 0},
        {"train": "false"},
        {"weight": 1, "label": False},
        {"stop_reason": "max_tokens"},
        {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]},
        {"content": [{"type": "text", "text": "Never.", "train": False}]},
    ],
    ids=str,
)
def test_a_reply_that_is_masked_stays_as_context(learned, mask):
    call = {"role": "tool_call", "content": json.dumps(CALL), "loss": False}
    wrong = [call, {"role": "tool_response", "content": "none"}, ANSWER | {"content": "Never."} | mask]
    assert learned({"messages": [USER, *wrong, USER, ANSWER | {"loss": True}]})[0] == ["At two."]


@pytest.mark.parametrize("column", [{"label": "sport"}, {"rating": 1}, {"reward": 7}, {"score": 1}], ids=str)
def test_a_label_that_is_no_verdict_is_named(read, column):
    (found,) = read({"messages": [USER, ANSWER]} | column)
    assert (found.labels.score, list(found.notes)) == (None, [f"rows whose column '{min(column)}' is not used"])


def test_a_trajectorys_reward_is_its_score(read):
    assert read({"task_id": 0, "reward": 0.75, "info": {}, "traj": [USER, ANSWER]})[0].labels.score == 0.75


@pytest.mark.parametrize(
    "reply",
    [
        {"content": [{"type": "tool_call", "tool_call": {"id": "c", "type": "function", "function": CALL}}]},
        {"content": "", "tool_calls": [{"name": "tide", "kwargs": CALL["arguments"]}]},
        {"content": [{"type": "tool-call", "toolCallId": "c", "toolName": "tide", "args": CALL["arguments"]}]},
        {"content": [{"type": "tool_use", "id": "c"} | CALL], "tool_calls": [{"id": "c"} | CALL]},
    ],
)
def test_arguments_and_results_are_found_under_other_keys(read, reply):
    result = {"role": "tool", "content": [{"type": "tool_result", "tool_result": {"at": "14:10"}}]}
    (found,) = read([USER, {"role": "assistant"} | reply, result, ANSWER])
    assert (calls_in(found.messages[1]), found.messages[2]["content"]) == ([ACTION], '{"at": "14:10"}')


def test_arguments_or_a_result_under_an_unknown_key_refuse_the_row(read):
    called = {"role": "assistant", "tool_calls": [CALL]}
    lost_result = [USER, called, {"role": "user", "content": [{"type": "tool_result", "outcome": "14:10"}]}]
    lost_arguments = [USER, called | {"tool_calls": [{"name": "tide", "with": {"place": "Quay"}}]}]
    problems = [row.problem for row in read({"messages": lost_result}, {"messages": lost_arguments})]
    assert "not read: outcome" in problems[0] and "not read: with" in problems[1]


def test_text_blocks_stay_apart_and_an_error_is_noted(read):
    blocks = [{"type": "text", "text": "no table"}, {"type": "text", "text": "try later"}]
    result = {"role": "user", "content": [{"type": "tool_result", "is_error": True, "content": blocks}]}
    (found,) = read([USER, {"role": "assistant", "tool_calls": [CALL]}, result, ANSWER | {"content": blocks}])
    assert [message["content"] for message in found.messages[2:]] == ["no table\ntry later"] * 2
    assert from_wire(ANSWER | {"content": blocks}) == found.messages[3]
    assert any("is_error" in note for note in found.notes)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER], "response": "At two."},
        {"messages": [USER], "response": {"type": "message", "role": "assistant", "content": "At two."}},
        {
            "contents": [{"parts": [{"text": "High tide?"}]}],
            "candidates": [{"content": ANSWER, "finishReason": "STOP"}],
        },
        {"request": {"input": "High tide?"}, "response": {"status": "completed", "output": [ANSWER]}},
        {"conversation": [{"human": "High tide?", "assistant": "At two."}]},
        {"messages": [{"type": "human", "content": "High tide?"}, {"type": "ai", "content": "At two."}]},
        {
            "messages": [
                {"lc": 1, "type": "constructor", "id": ["HumanMessage"], "kwargs": {"content": "High tide?"}},
                ANSWER,
            ]
        },
    ],
)
def test_other_places_for_a_question_and_its_reply(read, row):
    (found,) = read(row)
    assert (found.messages, found.notes) == ([USER, ANSWER], {})


def test_an_answer_that_is_an_object_is_not_taken_for_a_message(read):
    for answer in ({"from": "Quay", "to": "Point"}, {"type": "user", "name": "Ann"}, {"choices": ["a", "b"]}):
        assert json.loads(read({"input": "Extract.", "output": answer})[0].messages[1]["content"]) == answer


def test_xlam_rows_give_calls_and_json_schemas(read):
    parameters = {"place": {"type": "str"}, "days": {"type": "List[int], optional"}}
    tools = json.dumps([{"name": "tide", "parameters": parameters}])
    (found,) = read({"id": 0, "query": "High tide?", "answers": json.dumps([CALL, CALL]), "tools": tools})
    assert calls_in(found.messages[1]) == [ACTION, ACTION]
    assert found.tools[0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"place": {"type": "string"}, "days": {"type": "array", "items": {"type": "integer"}}},
        "required": ["place"],
    }


def test_calls_on_the_lines_of_one_tag(read):
    line = json.dumps({"name": "tide", "parameters": CALL["arguments"]})
    output = f"<think> Two. </think>\n<tool_call>\n{line}\n{line}\n</tool_call>"
    reply = read({"instruction": "Use <tool_call>.", "output": output})[0].messages[1]
    assert (calls_in(reply), reply["reasoning_content"]) == ([ACTION, ACTION], "Two.")


def test_arrows_nulls_are_dropped_and_noted_but_a_meant_null_stays(read):
    def row(boat):
        tool = {"name": "tide", "parameters": {"type": "object", "properties": {"place": {}, "boat": boat}}}
        call = {"name": "tide", "arguments": {"place": "Quay", "boat": None}}
        return {"tools": [tool], "messages": [USER, {"role": "assistant", "tool_calls": [call]}]}

    padded, meant = read(row(None), row({"type": ["string", "null"]}))
    assert (calls_in(padded.messages[1]), "boat" in str(padded.tools)) == ([ACTION], False)
    assert any("nulls" in note for note in padded.notes)
    assert (calls_in(meant.messages[1])[0].arguments, meant.notes) == ({"place": "Quay", "boat": None}, {})


def event(id, parent, role, content, message_id=None, **more):
    message = {"role": role, "content": content, "id": message_id}
    return {"type": role, "uuid": id, "parentUuid": parent, "sessionId": "s", "message": message} | more


def texts(transcript):
    return [message["content"] for message in transcript.messages]


def test_an_event_log_is_split_at_subagents_and_compaction_and_loses_what_was_rewound(read):
    main, subagent, compacted = read(
        {"type": "file-history-snapshot"},
        event("1", None, "user", "first"),
        event("2", "1", "assistant", "one"),
        event("a", None, "user", "errand", isSidechain=True),
        event("3", "2", "user", "regretted"),
        event("b", "a", "assistant", "done", isSidechain=True),
        event("4", "3", "assistant", "wrong"),
        event("5", "2", "user", "second"),
        event("6", "5", "assistant", "API Error: 529", isApiErrorMessage=True),
        event("7", "6", "assistant", "two"),
        {"type": "system", "subtype": "compact_boundary", "uuid": "8", "parentUuid": None, "sessionId": "s"},
        event("9", "8", "user", "summary", isCompactSummary=True),
        event("10", "9", "assistant", "three"),
    )
    assert texts(main) == ["first", "one", "second", "two"]
    assert (texts(subagent), texts(compacted)) == (["errand", "done"], ["summary", "three"])
    assert [count for note, count in main.notes.items() if "rewound" in note or "made up" in note] == [1, 2]


def test_a_reply_whose_results_came_between_its_calls_is_one_reply(read):
    def call(id):
        return [{"type": "tool_use", "id": id} | CALL]

    def result(id):
        return [{"type": "tool_result", "tool_use_id": id, "content": id}]

    (found,) = read(
        event("1", None, "user", "first"),
        event("2", "1", "assistant", call("a"), "m"),
        event("3", "2", "user", result("a")),
        event("4", "2", "assistant", call("b"), "m"),
        event("5", "3", "user", "reminder", isMeta=True),
        event("6", "4", "user", result("b")),
        event("7", "6", "assistant", "done"),
    )
    assert (texts(found), len(calls_in(found.messages[1]))) == (["first", "", "a", "b", "reminder", "done"], 2)


def test_sessions_are_told_apart_and_nothing_is_learned_past_a_damaged_line(read):
    def line(session, message):
        return {"type": message["role"], "sessionId": session, "message": message}

    lines = [line("a", USER), line("b", USER), line("a", ANSWER), line("b", ANSWER), '{"type": "us', line("b", ANSWER)]
    damaged, first, second = read(*lines)
    assert (damaged.number, first.messages, second.messages) == (5, [USER, ANSWER], [USER, ANSWER])


def test_codex_free_text_calls_and_compaction(read):
    items = [
        USER | {"type": "message"},
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "custom_tool_call", "status": "completed", "call_id": "c", "name": "patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "ok"},
    ]
    first, second = read(
        {"type": "session_meta", "payload": {"id": "s", "instructions": None}},
        {"type": "event_msg", "payload": {"type": "user_message", "message": "High tide?"}},
        *({"type": "response_item", "payload": item} for item in items),
        {"type": "compacted", "payload": {"message": "High tide?"}},
        {"type": "response_item", "payload": ANSWER},
    )
    assert (texts(first), calls_in(first.messages[1])) == (
        ["High tide?", "", "ok"],
        [Action("patch", {"input": "*** Begin"})],
    )
    assert second.messages == [USER, ANSWER]
