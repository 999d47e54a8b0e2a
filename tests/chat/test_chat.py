import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localrl.chat.actions import ActionFormat, InvalidAction
from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import PARSERS, assistant_message, calls_in, decode_arguments, string_tool
from localrl.chat.wire import from_wire, to_wire
from localrl.models.packing import segments
from localrl.recipe.loading import load_recipe
from localrl.records import Action
from localrl.rollout.agents.model import ModelAgent
from localrl.runtime.loading import Runtime
from localrl.sampling.protocol import Sample, Sampler
from tests.support.chats import FAMILIES, chat_of, tokenizer_of
from tests.support.models import random_model
from tests.support.playing import household_engine, play_one

MODES = [(family, False) for family in FAMILIES] + [("qwen3", True), ("qwen3.5", True)]
TYPES = {"text": "string", "count": "integer", "flag": "boolean", "items": "array", "options": "object"}
SCHEMA = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs it.", "parameters": SCHEMA}}]
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]


class Parrot(Sampler):
    """A sampler that says the given ids in turn, and keeps its prompts."""

    def __init__(self, replies):
        self.replies = replies
        self.prompts = []

    def advance(self, prompts, decoding):
        self.prompts += [prompt.ids for prompt in prompts]
        return [Sample(self.replies[len(self.prompts) - 1])]


def play_ids(chat, replies, **agent):
    parrot = Parrot(replies)
    engine = household_engine(agent=agent, max_steps=len(replies))
    recipe = load_recipe("quickstart", ["model.max_length=4096"])
    return play_one(engine, ModelAgent(parrot, chat, recipe.agent, recipe.model.max_length, 1.0)), parrot


def trained_contexts(episode):
    """Each trained token, with all that precedes it in training."""
    return [(s.ids[:at].tolist(), s.ids[at]) for s in segments(episode.tokens()) for at in s.trained]


def sampled_contexts(parrot):
    pairs = zip(parrot.prompts, parrot.replies, strict=True)
    return [(prompt + reply[:at], token) for prompt, reply in pairs for at, token in enumerate(reply)]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "thinking"), MODES)
@pytest.mark.parametrize("calls", [[], [Action("run", {"text": "a b", "count": 2})]])
def test_a_reply_survives_render_and_parse(family, thinking, calls):
    chat = chat_of(family, thinking)
    reply = assistant_message("" if calls else "go shelf", calls, "I wonder.\nThe shelf." if thinking else "")
    prompt, target = chat.target(OPENING, reply, TOOLS)
    assert prompt == chat.prompt(OPENING, TOOLS)
    assert target[-1] in chat.stop_ids
    assert chat.parse(target, TOOLS) == reply


@pytest.mark.slow
def test_a_qwen3_5_reply_holds_only_the_end_of_the_think_block():
    chat = chat_of("qwen3.5", True)
    assert chat.tokenizer.decode(chat.prompt(OPENING)).endswith("<think>\n")
    parsed = chat.parse(chat.encode("Hmm.\n</think>\n\ngo desk<|im_end|>"))
    assert (parsed["reasoning_content"], parsed["content"]) == ("Hmm.", "go desk")
    assert chat.parse(chat.encode("I might go desk"))["content"] == ""


words = st.text(st.sampled_from("ab 1\n\"'\\{}é雪"), max_size=10)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@given(
    arguments=st.fixed_dictionaries(
        {},
        optional={
            "text": words,
            "count": st.integers(-99, 99),
            "flag": st.booleans(),
            "items": st.lists(words | st.integers(0, 9), max_size=2),
            "options": st.dictionaries(words, words, max_size=2),
        },
    ),
    encodings=st.integers(0, 2),
)
def test_rendered_arguments_parse_back_to_the_original(family, arguments, encodings):
    written = arguments
    for _ in range(encodings):
        written = json.dumps(written)
    reply = from_wire({"role": "assistant", "tool_calls": [{"function": {"name": "run", "arguments": written}}]})
    chat = chat_of(family)
    assert calls_in(chat.parse(chat.target(OPENING, reply, TOOLS)[1], TOOLS)) == [Action("run", arguments)]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_equal_a_servers_and_have_at_most_one_bos(family):
    chat = chat_of(family)
    served = chat.tokenizer.apply_chat_template(
        OPENING, tools=TOOLS, add_generation_prompt=True, enable_thinking=False, return_dict=False
    )
    assert chat.prompt(OPENING, TOOLS) == served
    if family == "llama3.1":
        assert chat.tokenizer.encode("x")[0] == chat.tokenizer.bos_token_id
        assert served.count(chat.tokenizer.bos_token_id) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("family", "thinking"), MODES)
@pytest.mark.parametrize("style", ["text", "tools"])
def test_every_token_is_trained_in_the_context_it_was_sampled_in(family, thinking, style):
    chat, actions = chat_of(family, thinking), household_engine(agent={"actions": style}).spec.actions
    plan = [Action.harness_call("recall", "mug"), Action.command("go desk"), Action.command("go bed")]
    replies = [actions.write(action) | ({"reasoning_content": "Hmm."} if thinking else {}) for action in plan]
    episode, parrot = play_ids(chat, [chat.target(OPENING, r, actions.tools)[1] for r in replies], actions=style)
    assert [turn.action for turn in episode.turns] == plan
    assert episode.turns[1].observation in chat.tokenizer.decode(parrot.prompts[2])
    assert trained_contexts(episode) == sampled_contexts(parrot)
    # Qwen drops earlier think blocks after a user's message, and Qwen3 drops empty ones after a tool's too.
    rewrites = family.startswith("qwen") and (style == "text" or (family == "qwen3" and not thinking))
    assert len(segments(episode.tokens())) == (3 if rewrites else 1)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_non_canonical_split_is_trained_as_it_was_sampled(family):
    chat = chat_of(family)
    canonical = chat.target(OPENING, assistant_message("go shelf"))[1]
    spelled = [token for letter in "go shelf" for token in chat.encode(letter)] + canonical[-1:]
    assert spelled != canonical
    episode, parrot = play_ids(chat, [spelled, canonical])
    assert episode.turns[0].action == Action.command("go shelf")
    assert trained_contexts(episode) == sampled_contexts(parrot)


@pytest.mark.slow
def test_the_models_own_stop_tokens_end_a_reply_too(tmp_path):
    tokenizer = tokenizer_of("llama3.1")
    random_model("llama", tokenizer, tmp_path, eos_token_id=[128001, 128008], hidden_size=4)
    chat = Runtime(
        load_recipe("quickstart", [f"model.name={tmp_path}", "agent.actions=tools", "model.max_length=4096"])
    ).chat
    assert chat.stop_ids == {128001, 128008, 128009}
    reply = chat.encode('<|python_tag|>{"name": "run", "parameters": {"count": 2}}<|eom_id|>')
    assert calls_in(chat.parse(reply, TOOLS)) == [Action("run", {"count": 2})]


def test_a_template_without_tools_gains_them_and_is_otherwise_unchanged(capsys):
    plain, extended = ChatFormat(tokenizer_of("smollm2")), ChatFormat(copy.copy(tokenizer_of("smollm2")), tools=True)
    for chat in (plain, extended):
        chat.mention_added_tools()
    assert capsys.readouterr().err.count("has no tools") == 1
    history = [*OPENING, assistant_message(" Yes\n"), {"role": "user", "content": "{{ more }}"}]
    for messages in (history, history[1:]):
        assert extended.prompt(messages) == plain.prompt(messages)
        assert "Runs it." in extended.tokenizer.decode(extended.prompt(messages, TOOLS))


PIECES = ["<tool_call>", "</tool_call>", "<function=run>", "</function>", "<parameter=count>", "</parameter>"]
PIECES += ['{"name": "run"', ', "arguments": ', "{}", "}", "[", '"\\ud800"', "1", "\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_parsers_find_calls_or_keep_the_whole_text(text):
    for parser in PARSERS:
        content, calls = parser(text, TOOLS)
        assert all(isinstance(call.arguments, dict) for call in calls)
        assert calls or content == text


@pytest.mark.parametrize("value", ["[1]", "{", 3, None, '{"a": "\\ud800"}'])
def test_arguments_that_are_no_object_are_refused(value):
    assert decode_arguments(value) is None


OFFERED = [string_tool("act", "", "command"), string_tool("recall", "", "query", required=False)]


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ("go shelf", Action.command("go shelf")),
        ("\n go shelf \nAt the shelf: mug.", Action.command("go shelf")),
        ("Thought: hmm\nAction: Recall [the mug]", Action.harness_call("recall", "the mug")),
        ("recall", Action.harness_call("recall", "")),
        ("recalls mug", Action.command("recalls mug")),
        ("track mug", Action.command("track mug")),
    ],
)
def test_text_actions(text, action):
    assert ActionFormat("text", OFFERED).read(assistant_message(text)) == action


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ([], "exactly one"),
        ([Action.command("a"), Action.command("b")], "exactly one"),
        ([Action("fly", {})], "no tool named fly"),
        ([Action("act", {})], "needs a command"),
        ([Action("act", {"cmd": "a"})], "takes no cmd"),
    ],
)
def test_bad_tool_calls_are_explained_to_the_model(calls, cause):
    with pytest.raises(InvalidAction, match=cause):
        ActionFormat("tools", OFFERED).read(assistant_message("go shelf", calls))


def test_wire_form_pairs_results_with_calls_and_round_trips():
    calls = [Action.command("a"), Action.command("b")]
    messages = [*OPENING, assistant_message("", calls), *({"role": "tool", "content": c} for c in "ab")]
    wire = to_wire(messages)
    assert [message["tool_call_id"] for message in wire[3:]] == [call["id"] for call in wire[2]["tool_calls"]]
    assert [from_wire(message) for message in wire] == messages
