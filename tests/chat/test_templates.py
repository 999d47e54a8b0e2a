"""Every chat template that TRL ships, and llama.cpp's for the families that TRL lacks."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import localrl
from localrl.chat.actions import is_malformed_call
from localrl.chat.format import ChatFormat, RenderError
from localrl.chat.history import one_call_each, with_call_ids
from localrl.chat.named_templates import bundled_templates
from localrl.chat.response_templates import template_parsers
from localrl.chat.tool_calls import assistant_message, calls_in
from localrl.chat.wire import to_wire
from localrl.commands.data import show
from localrl.errors import InputError
from localrl.export.manifest import vllm_parsers
from localrl.records import Action
from localrl.serve.stream_writer import settled
from tests.support.models import CHATML, random_model
from tests.support.templates import MISTRAL_7B, NEMO, template_of, template_tokenizer

MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
SMOLLM3, QWQ, GEMMA_31B = "HuggingFaceTB-SmolLM3-3B", "Qwen-QwQ-32B", "google-gemma-4-31B-it"
FROM_LLAMA_CPP = [NEMO, MISTRAL_7B, MINISTRAL, "Mistral-Small-3.2-24B-Instruct-2506", SMOLLM3, QWQ, GEMMA_31B]
REFUSED = {
    "diffusion_gemma": "cannot read",
    "gemma": "cannot render tools",
    "glm4moe": "no special token",
    "gptoss": "begins each reply with '<|channel|>final<|message|>'",
    "idefics3": "plain text",
    "lfm2_2_5": "cannot read",
    "lfm2_2_5_vl": "cannot read",
    "llava_next": "refuses the conversation",
    "muse_glimmer": "begins each reply with",
}
TYPES = {"text": "string", "count": "integer", "flag": "boolean", "items": "array"}
PROPERTIES = {name: {"type": kind, "description": "It."} for name, kind in TYPES.items()}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs it.", "parameters": SCHEMA}}]
RUN = Action("run", {"text": "7", "count": 7, "flag": False, "items": ["a, b", "it's"]})
OTHER = Action("run", {"text": "other"})
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
RESULT = {"role": "tool", "content": "It ran."}


def slow(*names):
    return [pytest.param(name, marks=[pytest.mark.slow] * ("-" in name)) for name in names]


def tokenizer_of(name):
    return template_tokenizer(template_of(name))


def chat_of(name, thinking=False):
    return ChatFormat(tokenizer_of(name), thinking, tools=True)


def check_data(tmp_path, tokenizer, *messages):
    random_model("llama", tokenizer, tmp_path / "model")
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": to_wire(messages, ["reasoning"]), "tools": TOOLS}))
    return localrl.check_data(str(tmp_path / "data.jsonl"), model=str(tmp_path / "model"))


@pytest.mark.parametrize("name", slow(*sorted(bundled_templates().keys() - REFUSED.keys()), *FROM_LLAMA_CPP))
def test_a_conversation_with_a_system_prompt_reasoning_and_calls_round_trips(name):
    for thinking in {False, chat_of(name).renders_reasoning}:
        chat, messages = chat_of(name, thinking), list(OPENING)
        calls = [RUN, OTHER] if chat.takes_several_calls else [RUN]
        for reply, answers in [
            (assistant_message("", calls, "Hmm.\nRun it." * thinking), [RESULT] * len(calls)),
            (assistant_message("Done.", reasoning="So." * thinking), [{"role": "user", "content": "Again."}]),
            (assistant_message("No."), []),
        ]:
            prompt, target = chat.target(messages, reply, TOOLS)
            assert prompt == chat.prompt(messages, TOOLS)
            assert [token in chat.stop_ids for token in target] == [False] * (len(target) - 1) + [True]
            assert chat.parse(target, TOOLS) == reply
            assert chat.decode(prompt).count("Be brief.") == 1
            messages += [reply, *answers]
        assert all(part in chat.decode(prompt) for part in ("Be brief.", "Runs it.", "it's", "It ran.", "Again."))


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_the_others_are_refused_with_their_cause_before_any_weights_are_read(name, cause, tmp_path):
    random_model("llama", tokenizer_of(name), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    overrides = [f"model.name={tmp_path}", "agent.actions=tools", "export=null"]
    with pytest.raises(InputError, match=re.escape(cause)):
        localrl.run("quickstart", overrides, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("deepseek_r1_distill", "Three fours.\n</think>\n\nTwelve."),
        ("gemma4", "<|channel>thought\nThree fours.\n<channel|>Twelve."),
        pytest.param(QWQ, "Three fours.\n</think>\n\nTwelve.", marks=pytest.mark.slow),
        pytest.param(SMOLLM3, "<think>\nThree fours.\n</think>\n\nTwelve.", marks=pytest.mark.slow),
        pytest.param(MINISTRAL, "[THINK]Three fours.[/THINK]Twelve.", marks=pytest.mark.slow),
    ],
)
def test_reasoning_is_learned_in_the_familys_own_form_though_its_template_leaves_it_out(name, written):
    chat = chat_of(name)
    target = chat.target(OPENING, assistant_message("Twelve.", reasoning="Three fours."))[1]
    assert chat.decode(target) == written + chat.end_of_turn


def test_an_empty_thought_that_the_prompt_does_not_open_is_not_taught():
    thought = "{{ '<think></think>' * (m.role == 'assistant') }}"
    chat = ChatFormat(template_tokenizer(CHATML.replace("{{ m.content }}", thought + "{{ m.content }}")))
    assert chat.decode(chat.target(OPENING, assistant_message("The bowline."))[1]) == "The bowline.<|im_end|>"


def test_a_model_that_always_thinks_is_read_so_and_can_still_be_asked_for_one_word():
    chat = chat_of("deepseek_r1_distill")
    assert chat.parse(chat.encode("Hmm.</think>go sink")) == assistant_message("go sink", reasoning="Hmm.")
    brief = chat.without_thinking()
    assert brief.decode(brief.prompt(OPENING)).endswith("<think>\n\n</think>\n\n")
    assert brief.parse(brief.target(OPENING, assistant_message("Yes"))[1]) == assistant_message("Yes")


@pytest.mark.slow
def test_reasoning_under_a_prompt_that_has_turned_it_off_is_refused():
    messages = [{"role": "system", "content": "/no_think"}, OPENING[1]]
    with pytest.raises(RenderError, match="turns thinking off"):
        chat_of(SMOLLM3).target(messages, assistant_message("Twelve.", reasoning="Hmm."))


def test_a_system_message_that_the_template_would_drop_is_refused():
    chat = ChatFormat(template_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'system'")))
    assert "Go." in chat.decode(chat.prompt(OPENING[1:]))
    with pytest.raises(RenderError, match="system message"):
        chat.prompt(OPENING)


@pytest.mark.parametrize("name", slow("deepseek_r1_distill", SMOLLM3))
def test_a_second_system_message_is_rendered_or_refused(name):
    messages = [*OPENING, assistant_message("Gone."), {"role": "system", "content": "In French."}, OPENING[1]]
    assert "In French." in chat_of("qwen3").render(messages, (), False, prompt=True)
    with pytest.raises(RenderError, match="second system message"):
        chat_of(name).prompt(messages)


@pytest.mark.slow
def test_mistrals_system_message_stays_where_it_was_after_a_call_and_in_the_saved_template():
    chat, later = chat_of(NEMO), [*OPENING, assistant_message("Gone."), {"role": "user", "content": "Again."}]
    after_a_call = with_call_ids([*later, assistant_message("", [RUN]), RESULT])
    saved = chat.tokenizer.apply_chat_template(after_a_call, tools=TOOLS, tokenize=False)
    assert saved.startswith(tokenizer_of(NEMO).apply_chat_template(later, tools=TOOLS, tokenize=False))


@pytest.mark.parametrize("name", slow("gemma4", GEMMA_31B))
def test_text_beside_a_call_does_not_end_gemma_4s_turn(name, tmp_path):
    chat, said = chat_of(name), assistant_message("I will look.", [RUN])
    assert chat.prompt([*OPENING, said, RESULT], TOOLS) == chat.prompt(
        [*OPENING, said | {"content": ""}, RESULT], TOOLS
    )
    report = check_data(tmp_path, tokenizer_of(name), *OPENING, said, RESULT, assistant_message("Done."))
    assert (report["rejected"], report["lengths"]["without_text"]) == ([], 1)


@pytest.mark.slow
def test_a_model_whose_prompts_open_a_thought_finishes_grpo_with_no_sft(tmp_path):
    random_model("llama", tokenizer_of("deepseek_r1_distill"), tmp_path / "model")
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": OPENING, "answer": 34}))
    recipe = {
        "model": {"name": "./model", "quantization": "none", "precision": "float32", "max_length": 512},
        "env": {"name": "prompts", "tasks": "tasks.jsonl", "held_out": 0},
        "agent": {"max_reply_tokens": 4},
        "grpo": {"steps": 1, "tasks_per_step": 1, "group_size": 2},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    localrl.run(tmp_path / "recipe.yaml", out=tmp_path / "run")
    assert (tmp_path / "run/report.html").is_file()


def test_gemma_4_names_the_tool_of_each_result():
    chat, calls = chat_of("gemma4"), assistant_message("", [RUN, Action("other", {})])
    assert re.findall(r"response:(\w+)", chat.decode(chat.prompt([*OPENING, calls, RESULT, RESULT]))) == [
        "run",
        "other",
    ]


def test_llama_learns_two_calls_as_two_replies_and_counts_the_text_that_it_drops(tmp_path):
    calls = assistant_message("I will look.", [RUN, OTHER])
    report = check_data(tmp_path, tokenizer_of("llama3_1"), *OPENING, calls, RESULT, RESULT, assistant_message("Done."))
    assert (report["rejected"], report["lengths"]["without_text"]) == ([], 1)
    assert ["1 reply is" in report["warnings"][0], "split" in report["warnings"][1]] == [True, True]
    shown = show(str(tmp_path / "data.jsonl"), None, None, str(tmp_path / "model"))
    learned = [text for sequence in shown["sequences"] for text, is_learned in sequence if is_learned]
    assert [("it's" in text, "other" in text) for text in learned] == [(True, False), (False, True), (False, False)]


def test_one_reply_without_its_reasoning_is_counted_as_one(tmp_path):
    report = check_data(tmp_path, tokenizer_of("qwen2_5"), *OPENING, assistant_message("Twelve.", reasoning="Hmm."))
    assert "1 reply is learned" in report["warnings"][0]


@given(st.lists(st.integers(0, 3), max_size=4))
def test_splitting_and_numbering_calls_keep_each_call_with_its_result(sizes):
    messages = list(OPENING)
    for turn, size in enumerate(sizes):
        names = [f"{turn}-{number}" for number in range(size)]
        messages.append(assistant_message("text", [Action(name, {}) for name in names]))
        messages += [{"role": "tool", "content": name} for name in names]
    split = one_call_each(messages)
    assert all(len(calls_in(message)) <= 1 for message in split)
    assert sum(message["content"] == "text" for message in split) == len(sizes)
    for numbered in map(with_call_ids, (messages, split)):
        ids = {call["id"]: call["function"]["name"] for one in numbered for call in one.get("tool_calls", ())}
        assert ids == {one["tool_call_id"]: one["content"] for one in numbered if one["role"] == "tool"}
        assert len(ids) == sum(sizes)


PIECES = ["[TOOL_CALLS]", "run", "[ARGS]", "{}", '[{"name": "run"', ', "arguments": ', "}]", "[", "1", '"\\ud800"']
PIECES += ["<|tool_call>", "call:run", "{text:", '<|"|>', "}", "<tool_call|>"]


@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_template_parsers_find_calls_or_keep_the_whole_text(text):
    for parser in template_parsers():
        content, calls = parser(text, TOOLS)
        assert all(isinstance(call.arguments, dict) for call in calls)
        assert parser.opening not in content if calls else content == text
        assert is_malformed_call(text) or parser.opening not in text


@pytest.mark.parametrize("name", slow("gemma4", MINISTRAL, "qwen3"))
def test_a_stream_shows_no_part_of_a_tag_or_a_call(name):
    chat, reply = chat_of(name, True), assistant_message("", [RUN], "Hmm.")
    target = chat.target(OPENING, reply, TOOLS)[1]
    for length in range(len(target)):
        shown = settled(chat.parse(target[:length]), (), has_tools=True)
        assert not shown["content"] and "Hmm.".startswith(shown["reasoning_content"])


@pytest.mark.parametrize(
    ("name", "parsers"),
    [
        ("gemma4", ["gemma4", "gemma4"]),
        ("deepseek_r1_distill", ["hermes", "deepseek_r1"]),
        pytest.param(MINISTRAL, ["mistral", "mistral"], marks=pytest.mark.slow),
    ],
)
def test_vllm_is_told_the_familys_forms(name, parsers):
    assert list(vllm_parsers(chat_of(name), thinks=True).values()) == parsers
