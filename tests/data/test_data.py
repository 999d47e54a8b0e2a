"""Rows as conversations, and `localrl data`."""

import csv
import json
import shutil
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localrl as api
from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message, calls_in
from localrl.data.conversations import from_transcript
from localrl.data.corpus import Corpus
from localrl.data.examples import Tokenizer, expendable, without
from localrl.data.labels import Labels
from localrl.data.statistics import DataStatistics
from localrl.data.transcripts import transcript_of
from localrl.recipe.sft import SftSettings
from localrl.records import Action
from localrl.rows.row import Row
from tests.support.commands import localrl
from tests.support.models import family_tokenizer, small_tokenizer

FUNCTION = {"name": "weather", "description": "Look.", "parameters": {"type": "object", "properties": {}}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
ENCODED = CALL | {"arguments": '{"city": "Oslo"}'}
USER, ANSWER = {"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "Yes."}
EXPECTED = [USER, assistant_message("", [Action(**CALL)], "Hmm."), {"role": "tool", "content": "wet"}, ANSWER]


def turns(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


FORMS = {
    "openai": {
        "tools": [TOOL],
        "messages": [
            USER,
            {"role": "assistant", "reasoning": "Hmm.", "tool_calls": [{"id": "a", "function": ENCODED}]},
            {"role": "tool", "tool_call_id": "a", "content": "wet"},
            ANSWER,
        ],
    },
    "openai functions": {
        "functions": [FUNCTION],
        "messages": [
            {"Role": "User", "Content": "Rain?"},
            {"role": "assistant", "content": "<think>\nHmm.\n</think>\n\n", "function_call": ENCODED},
            {"role": "function", "name": "weather", "content": "wet"},
            ANSWER,
        ],
    },
    "openai blocks": {
        "tools": [{"name": "weather", "description": "Look.", "input_schema": FUNCTION["parameters"]}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hmm."},
                    {"type": "tool_use", "id": "a", "name": "weather", "input": CALL["arguments"]},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "wet"}]},
            ANSWER,
        ],
    },
    "openai responses": {
        "tools": [{"type": "function"} | FUNCTION],
        "messages": [
            USER,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
            {"type": "function_call", "call_id": "a"} | ENCODED,
            {"type": "function_call_output", "call_id": "a", "output": "wet"},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
        ],
    },
    "sharegpt": {
        "tools": json.dumps([FUNCTION]),
        "conversations": turns(
            ("human", "Rain?"),
            ("function_call", f"<think>Hmm.</think>{json.dumps(CALL)}"),
            ("observation", "wet"),
            ("GPT", "Yes."),
        ),
    },
    "hermes": {
        "conversations": turns(
            ("system", f"Tools are in <tools></tools> tags. <tools>\n{json.dumps([TOOL])}\n</tools>"),
            ("human", "Rain?"),
            ("gpt", f"<think>Hmm.</think>\n<tool_call>\n{CALL}\n</tool_call>"),
            ("tool", "<tool_response>\nwet\n</tool_response>"),
            ("gpt", "Yes."),
        )
    },
    "atif": {
        "schema_version": "ATIF-v1.6",
        "agent": {"tool_definitions": [TOOL]},
        "steps": [
            {"source": "user", "message": "Rain?"},
            {
                "source": "agent",
                "message": "",
                "reasoning_content": "Hmm.",
                "tool_calls": [{"tool_call_id": "a", "function_name": "weather", "arguments": CALL["arguments"]}],
                "observation": {"results": [{"content": "wet"}]},
            },
            {"source": "agent", "message": "Yes."},
        ],
    },
    "mini-swe-agent": {
        "trajectory_format": "mini-swe-agent-1.1",
        "tools": [TOOL],
        "messages": [*EXPECTED, {"role": "exit", "content": "Submitted"}],
    },
    "prompt-completion": {"tools": [TOOL], "prompt": [USER], "completion": EXPECTED[1:]},
}


def write(path, *rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def read(path):
    return [(c.exchanges, c.tools) for c in Corpus(SftSettings(data=[str(path)]))]


def messages_of(row):
    return transcript_of(Row("file", 1, row)).messages


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_conversation_as_json_as_csv_and_converted(tmp_path, form):
    expected = [([(EXPECTED[:1], EXPECTED[1]), (EXPECTED[:3], ANSWER)], [TOOL])]
    path = write(tmp_path / "a.jsonl", FORMS[form])
    assert read(path) == expected
    assert api.convert_data(path, tmp_path / "out.jsonl")["format"] == form.split()[0]
    assert read(tmp_path / "out.jsonl") == expected
    with (tmp_path / "a.csv").open("w", encoding="utf-16", newline="") as stream:
        csv.writer(stream, delimiter=";").writerows([map(str.upper, FORMS[form]), FORMS[form].values()])
    assert read(tmp_path / "a.csv") == expected


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"instruction": "Add.", "input": "1, 2", "output": 3}, ["Add.\n\n1, 2", "3"]),
        ({"system": "S", "history": [["a", "b"]], "Instruction": "c", "input": "", "output": "d"}, list("Sabcd")),
        ({"prompt": "a", "input": float("nan"), "completion": ANSWER}, ["a", "Yes."]),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}, USER, ANSWER]}, ["T", "Rain?", "Yes."]),
        ({"question": "a", "answer": "Write <tool_call> tags."}, ["a", "Write <tool_call> tags."]),
    ],
)
def test_pairs(row, texts):
    assert [message["content"] for message in messages_of(row)] == texts


def test_results_follow_the_order_of_their_calls():
    calls = {"role": "assistant", "tool_calls": [{"id": id, "function": ENCODED} for id in "ab"]}
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in "ba"]
    assert [message["content"] for message in messages_of([USER, calls, *results])[2:]] == ["a", "b"]
    with pytest.raises(ValueError, match="a call has no result"):
        messages_of([USER, calls, results[0], ANSWER])
    calls = {"role": "assistant", "tool_calls": [{"name": name} for name in "aba"]}
    results = [{"role": "function", "name": name[0], "content": name} for name in ("b", "a1", "a2")]
    assert [message["content"] for message in messages_of([USER, calls, *results])[2:]] == ["a1", "b", "a2"]


def test_the_schema_gives_a_tagged_argument_its_type():
    tool = {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}}
    text = "<tool_call><function=f><parameter=n>3</parameter><parameter=s>3</parameter></function></tool_call>"
    reply = messages_of({"tools": [tool], "messages": [USER, assistant_message(text)]})[1]
    assert calls_in(reply) == [Action("f", {"n": 3, "s": "3"})]


def test_a_message_a_row_is_grouped_by_its_conversation(tmp_path):
    (tmp_path / "a.csv").write_text("conversation_id,role,content\n1,user,a\n1,assistant,b\n2,user,c\n2,assistant,d\n")
    assert [exchanges[0][1]["content"] for exchanges, _ in read(tmp_path / "a.csv")] == ["b", "d"]
    (tmp_path / "a.csv").write_text("Conv ID,role,content\n1,user,a\n2,user,c\n1,assistant,b\n")
    with pytest.raises(api.InputError, match="row 3: conversation 1 goes on after another"):
        read(tmp_path / "a.csv")


BAD = {
    "not valid JSON": "{oops",
    "columns (text) are of no known format": {"text": "hi"},
    "no assistant message": {"messages": [USER]},
    "message 1: its role is 'robot'": {"messages": [{"role": "robot", "content": ""}]},
    "message 2: it has no 'content'": {"messages": [USER, {"role": "assistant", "txt": "Hello"}]},
    "type 'image_url'": {"messages": [{"role": "user", "content": [{"type": "image_url"}]}, ANSWER]},
    "call to 'f'": {"messages": [USER, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]},
    "no call awaits": {"messages": [USER, {"role": "tool", "content": "x"}, ANSWER]},
    "never closed": {"messages": [USER, {"role": "assistant", "content": '<tool_call>{"name": "f"'}]},
    "orient='records'": {"instruction": {"0": "a", "1": "b"}, "output": {"0": "c", "1": "d"}},
    "it has images": {"messages": [USER | {"images": ["a.png"]}, ANSWER]},
    "preference pair": {"prompt": "a", "chosen": "b", "rejected": "c"},
    "'output' is empty": {"instruction": "a", "output": " "},
}


def test_each_bad_row_is_named_and_a_run_stops_unless_told_to_go_on(tmp_path):
    path = write(tmp_path / "a.jsonl", {"messages": [USER, ANSWER], "rating": 5}, "", *BAD.values())
    result = localrl("data", "check", path, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["format"], report["conversations"]) == (2, "openai", 1)
    assert report["notes"] == {"rows whose column 'rating' is not used": 1}
    for (number, cause), rejected in zip(enumerate(BAD, 3), report["rejected"], strict=True):
        assert rejected["row"] == number
        assert cause in rejected["reason"]
    with pytest.raises(api.InputError, match=r"(?s)13 of 14 rows.*row 3: it is not valid JSON.*sft.skip_bad_rows"):
        read(path)
    assert len(list(Corpus(SftSettings(data=[str(path)], skip_bad_rows=True)))) == 1
    assert localrl("data", "convert", path, "--out", tmp_path / "out.jsonl").exit_code == 2
    assert len(read(tmp_path / "out.jsonl")) == 1
    assert "never overwrites" in localrl("data", "convert", path, "--out", path).stderr


KEYS = "messages conversations role from content value type text tool_calls function name arguments tools steps agent"
WORDS = "user assistant tool agent function_call observation tool_use tool_result reasoning {} [] <tool_call>{}"


@given(
    st.recursive(
        st.none() | st.integers(0, 1) | st.sampled_from([*WORDS.split(), USER, ANSWER]),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    ),
    st.sampled_from(list(FORMS.values())),
    st.lists(st.integers(0, 9), max_size=6),
)
def test_any_damage_to_a_row_gives_a_conversation_or_a_cause(junk, row, path):
    def damaged(value, path):
        if not path or not value or not isinstance(value, dict | list):
            return junk
        copy, keys = value.copy(), list(value if isinstance(value, dict) else range(len(value)))
        key = keys[path[0] % len(keys)]
        copy[key] = damaged(value[key], path[1:])
        return copy

    try:
        outcome = from_transcript(transcript_of(Row("file", 1, damaged(row, path)))).exchanges
    except ValueError as error:
        outcome = str(error)
    assert outcome


PUBLIC = {  # The format, then conversations, replies, tool calls and thoughts, counted in the raw files.
    "alpaca_alfworld_knowagent.json": ("alpaca", 114, 114, 0, 0),
    "alpaca_plain_tiny.json": ("alpaca", 2, 2, 0, 0),
    "atif_harbor_openhands.json": ("atif", 1, 2, 2, 0),
    "atif_harbor_terminus2_timeout.json": ("atif", 1, 3, 3, 0),
    "llamafactory_v1_blocks.jsonl": ("openai", 50, 112, 68, 112),
    "mini_swe_agent_local.traj.json": ("mini-swe-agent", 1, 2, 0, 0),
    "openai_multiturn_retail.jsonl": ("openai", 38, 353, 224, 0),
    "openai_tool_calls_stock.jsonl": ("openai", 86, 86, 36, 0),
    "sharegpt_glaive_toolcall.json": ("sharegpt", 200, 662, 137, 0),
    "swe_agent_function_calling.traj": ("swe-agent", 1, 11, 11, 0),
}


@pytest.fixture(scope="module")
def qwen():
    return ChatFormat(family_tokenizer("qwen3"), tools=True)


@pytest.mark.parametrize("name", PUBLIC)
def test_public_files_load_whole_and_their_calls_and_thoughts_reach_the_tokens(public_data, qwen, tmp_path, name):
    path = public_data / "sft" / name
    report = api.convert_data(path, tmp_path / "out.jsonl")
    assert (
        tuple(report[key] for key in ("format", "conversations", "replies", "tool_calls", "reasoning")) == PUBLIC[name]
    )
    assert not report["rejected"]
    assert read(tmp_path / "out.jsonl") == read(path)
    for transcript in list(DataStatistics().read(str(path)))[:6]:
        conversation = from_transcript(transcript)
        example = Tokenizer(qwen, 32768).example(conversation)
        for (_, reply), tokens in zip(conversation.exchanges, example, strict=True):
            parsed = qwen.parse(tokens.reply, [TOOL])
            assert calls_in(parsed) == calls_in(reply)
            assert parsed.get("reasoning_content", "") == reply.get("reasoning_content", "").strip()


@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(0, 12))
def test_a_shortened_conversation_keeps_its_task_its_question_and_each_call_with_its_result(steps, count):
    messages = [{"role": "system", "content": "rules"}]
    for turn, calls in enumerate(steps):
        messages += [{"role": "user", "content": turn}]
        for call in range(calls):
            messages += [{"role": "assistant", "tool_calls": (turn, call)}, {"role": "tool", "content": (turn, call)}]
        messages += [ANSWER]
    messages.pop()
    kept = without(messages, expendable(messages)[:count])
    assert (kept[:2], kept[-1]) == (messages[:2], messages[-1])
    assert {"role": "user", "content": len(steps) - 1} in kept
    for before, after in pairwise(kept[1:]):
        assert (before["role"] == "assistant") != (after["role"] == "assistant")
        assert before.get("tool_calls") == (after["content"] if after["role"] == "tool" else None)


def test_a_long_conversation_is_split_at_turns_and_counted(tmp_path):
    chat = ChatFormat(small_tokenizer(["question answer"]))
    said = [[{"role": "user", "content": f"question {n}"}, assistant_message(f"answer {n}")] for n in range(20)]
    said[9][1]["content"] *= 99
    (conversation,) = Corpus(SftSettings(data=[str(write(tmp_path / "a.jsonl", {"messages": sum(said, [])}))]))  # noqa: RUF017
    tokenizer, ids = Tokenizer(chat, 160, split_long=True), []
    for number, tokens in zip([*range(9), *range(10, 20)], tokenizer.example(conversation), strict=True):
        ids[tokens.kept :] = tokens.added + tokens.reply
        assert len(ids) <= 160
        assert "question 0" in chat.decode(ids)
        assert chat.decode(ids).endswith(
            f"question {number}<|im_end|>\n<|im_start|>assistant\nanswer {number}<|im_end|>"
        )
    assert (tokenizer.counts["too_long"], tokenizer.counts["left_out"]) == (1, 1)
    assert 0 < tokenizer.counts["shortened"] < 19
    assert len(Tokenizer(chat, 160).example(conversation)) == 19 - tokenizer.counts["shortened"]


def test_check_with_a_model_measures_and_show_marks_what_is_learned(tmp_path, random_models):
    hostile = {"role": "user", "content": "[red]Rain?\x1b[2J"}
    path = write(tmp_path / "a.jsonl", {"prompt": "x " * 9000, "completion": "y"}, [hostile, *EXPECTED[1:]])
    lengths = api.check_data(path, model=str(random_models["llama"]))["lengths"]
    assert (lengths["too_long"], lengths["left_out"], lengths["without_reasoning"]) == (1, 1, 1)
    shown = localrl("data", "show", path, "--row", 2, "--model", random_models["llama"]).stdout
    assert "[red]Rain?\\x1b[2J<|im_end|>" in shown
    assert "wet\n</tool_response><|im_end|>\n<|im_start|>assistant\n⟦Yes.<|im_end|>⟧" in shown
    assert "has no row 3" in localrl("data", "show", path, "--row", 3).stderr


def test_a_model_with_a_short_context_can_measure_data(random_models, tmp_path):
    model = shutil.copytree(random_models["llama"], tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 300}))
    (path := tmp_path / "rows.json").write_text(json.dumps([{"prompt": "the kettle", "completion": "was on"}]))
    result = localrl("data", "check", path, "--model", model, "--json")
    assert json.loads(result.stdout)["lengths"]["max_length"] == 300


def test_labels_of_a_later_release_ask_for_an_upgrade():
    assert Labels.read(Labels(kind="coding").column()["localrl"]).kind == "coding"
    with pytest.raises(ValueError, match=r"format 2\. Upgrade"):
        Labels.read({"format": 2, "mood": "fine"})
