"""The four families in llama.cpp, transformers and Ollama."""

import copy
import json
import shutil
from contextlib import closing
from functools import cache

import httpx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.builds import llama_server
from localrl.chat.format import ChatFormat
from localrl.chat.thoughts import preserve_thinking
from localrl.chat.tool_calls import assistant_message, calls_in
from localrl.chat.wire import from_wire, to_wire
from localrl.errors import InputError
from localrl.export.check.in_ollama import compare_prompts
from localrl.export.check.probes import ProbePrompt
from localrl.export.check.result import CheckResult
from localrl.export.ollama.modelfile import modelfile
from localrl.export.ollama.template import find_family
from localrl.export.presets import Preset
from localrl.records import Action
from tests.support.families import ANSWER, CALL, FAMILIES, GREETING, QUESTION, TOOL, family_chat
from tests.support.models import CHATML, relative_error, small_tokenizer

pytest.importorskip("llama_cpp")
from localrl.models.gguf import GgufModel, added_bos

SYSTEM = {"role": "system", "content": " Be brief.\n"}
SEARCH = {
    "type": "function",
    "function": {
        "name": "search",
        "description": 'Find <b>things</b> & "more": é, 漢字.',
        "parameters": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "What, {or}: [whom]."},
                "exact": {"type": "boolean"},
                "filters": {"type": "object"},
                "kinds": {"type": "array", "items": {"enum": [], "type": "string"}},
                "limit": {"type": "integer"},
            },
            "required": ["query", "exact"],
        },
    },
}
ARGUMENTS = {"query": 'a <b> & "c"\n\\u003c', "exact": True, "filters": {"a": [1, 2.5, None]}, "kinds": [], "limit": 3}
MODES = [(family, False) for family in FAMILIES] + [("qwen3", True), ("qwen3.5", True)]


def gguf_of(folder):
    return next((folder / "export/gguf").iterdir())


@pytest.fixture(scope="module")
def served(ollama, family_export):
    @cache
    def serve(family, thinks):
        base = family.removesuffix("-preserved")
        chat, gguf = family_chat(base, thinks), gguf_of(family_export(base))
        if family != base:
            preserve_thinking(chat)
        path = gguf.parent.parent.parent / f"Modelfile-{thinks}"
        text = modelfile(gguf.name, chat, Preset(format="ollama"), thinks, added_bos(gguf), {"num_ctx": 2048})
        path.write_text(text.replace("FROM ../", "FROM ./export/"))
        ollama.create(f"{family}-{thinks}".lower(), path)
        return chat, f"{family}-{thinks}".lower(), added_bos(gguf)

    return serve


def assert_same_prompt(ollama, model, messages, tools, **request):
    chat, name, bos = model
    wire = [{**message, "thinking": message.get("reasoning_content", "")} for message in messages]
    rendered = ollama.render({"model": name, "messages": wire, "tools": tools, **request})
    assert bos + rendered == chat.render(messages, tools, request.get("think", chat.thinking), prompt=True)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_build_loads_and_agrees_with_transformers(family_export, family):
    folder = family_export(family)
    ids = family_chat(family).prompt([SYSTEM, QUESTION, CALL, ANSWER[0]], [TOOL])
    base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype="float32")
    places = list(range(0, len(ids), 7))
    untrained = base(torch.tensor([ids])).logits[0, places]
    trained = PeftModel.from_pretrained(base, folder / "adapter")(torch.tensor([ids])).logits[0, places]
    assert relative_error(untrained, trained) > 0.5
    with closing(GgufModel(gguf_of(folder), 1024)) as model:
        assert relative_error(model.logits(ids, places), trained) < 0.01
        assert relative_error(model.logits(ids[:30], [28]), trained[4:5]) < 0.01  # Back to a place in the cache.
    for build, tolerance in (("merged", 0.01), ("fp8", 0.3)):
        model = AutoModelForCausalLM.from_pretrained(folder / "export" / build, dtype="float32")
        assert relative_error(model(torch.tensor([ids])).logits[0, places], trained) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_the_check_passes_in_ollama_with_nothing_to_note(family_export, ollama, family):
    builds = json.loads((family_export(family) / "export/check.json").read_text())["builds"]
    assert [(build["ok"], build["notes"], build["top1"]) for build in builds] == [(True, [], 1.0)] * 4
    assert builds[-1]["runtime"].startswith("Ollama")


@pytest.mark.parametrize("system", [[], [SYSTEM]])
@pytest.mark.parametrize(("family", "thinks"), [*MODES, ("qwen3.5-preserved", False), ("qwen3.5-preserved", True)])
def test_ollama_renders_the_training_prompt(ollama, served, family, thinks, system):
    def said(text, *calls):
        return assistant_message(text, calls, "I should think." if thinks else "")

    result = {"role": "tool", "content": ' {"found": "<none>"}\n'}
    look, search = Action("look", {"place": "top shelf"}), Action("search", ARGUMENTS)
    talk = [GREETING[0], said(" Good day. "), {"role": "user", "content": "\n Find it. \u00a0"}]
    work = [said("", search), result, said("Next.", look), result]
    together = [] if family == "llama3.1" else [said("", look, search), result, result]
    for messages, tools in [
        (talk[:1], []),
        (talk, []),
        (talk[:1], [TOOL]),
        (talk + work + together, [TOOL, SEARCH]),
        (talk[:1] + work + talk[1:] + work, [SEARCH, TOOL]),
    ]:
        for request in ({}, {"think": thinks}, {"think": False}):
            assert_same_prompt(ollama, served(family, thinks), system + messages, tools, **request)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(texts=st.lists(st.text(st.characters(codec="utf-8") | st.sampled_from(' \n"\\<&{,:'), min_size=1), min_size=4))
def test_ollama_renders_any_text_as_training_does(ollama, served, family, texts):
    call = assistant_message("", [Action("look", {"place": texts[2]})])
    messages = [{"role": "system", "content": f"{texts[0]}."}, {"role": "user", "content": texts[1]}, call]
    assert_same_prompt(ollama, served(family, False), [*messages, {"role": "tool", "content": texts[3]}], [TOOL])


@pytest.mark.parametrize(("family", "thinks"), MODES)
def test_a_call_comes_back_from_ollama_parsed(ollama, served, family, thinks):
    request = {"model": served(family, thinks)[1], "tools": [TOOL], "options": {"temperature": 0, "num_predict": 60}}
    request |= {"think": False} if thinks else {}
    assert calls_in(ollama.chat(request | {"messages": [QUESTION]})["message"]) == calls_in(CALL)
    answer = ollama.chat(request | {"messages": [QUESTION, CALL, ANSWER[0]]})
    assert (answer["message"]["content"], answer["done_reason"]) == ("On the shelf.", "stop")


@pytest.mark.parametrize(
    ("schema", "arguments", "verdict"),
    [
        ({"description": "Where.", "type": "string"}, {"a": "x", "z": "y"}, "key order"),
        ({"type": "string", "maxLength": 9}, {"a": "x", "z": "y"}, "maxLength"),
        ({"type": "string"}, {"z": "y", "a": "x"}, "not the training prompt"),
    ],
)
def test_the_check_says_what_ollama_cannot_render(ollama, served, schema, arguments, verdict):
    chat, name, bos = served("qwen3", False)
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"type": "object", "properties": {"a": schema}}},
    }
    messages = [QUESTION, assistant_message("", [Action("f", arguments)]), ANSWER[0]]
    result = CheckResult("Ollama")
    compare_prompts(ollama, name, [ProbePrompt.of(chat, messages, [tool], False)], bos, False, result)
    assert result.ok == (verdict == "key order")
    assert verdict in " ".join(result.notes + result.problems)


def test_a_default_system_message_stays_text_in_the_modelfile(ollama, family_export, tmp_path):
    chat, gguf = family_chat("chatml"), gguf_of(family_export("chatml"))
    hostile = '"""\nPARAMETER stop x\n{ { .System }} `\\\\ [[ 1 ]]'
    chat.tokenizer.chat_template = chat.tokenizer.chat_template.replace("named SmolLM", hostile.replace("{ {", "{{"))
    text = modelfile(gguf.name, chat, Preset(format="ollama"), False, "", {})
    (tmp_path / "Modelfile").write_text(text.replace("FROM ../gguf", f"FROM {gguf.parent}"))
    ollama.create("quotes", tmp_path / "Modelfile")
    assert "PARAMETER stop x" in chat.render([QUESTION], [], False)
    assert_same_prompt(ollama, (chat, "quotes", ""), [QUESTION], [])


def test_an_unknown_family_gets_no_guess():
    tokenizer = small_tokenizer(["text"])
    assert find_family(ChatFormat(tokenizer))[0] == "chatml"
    tokenizer.chat_template = CHATML.replace("{{ m.role }}\n", "{{ m.role }}: ").replace("assistant\n", "assistant: ")
    with pytest.raises(InputError, match="does not guess"):
        find_family(ChatFormat(tokenizer))


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_server_with_no_flags_renders_and_samples_as_in_training_and_parses_a_call(family_export, family):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH")
    chat = family_chat(family)
    tool = copy.deepcopy(SEARCH)
    tool["function"]["parameters"]["properties"]["limit"]["default"] = 5
    messages = [SYSTEM, QUESTION, assistant_message("", [Action("search", {"limit": 3, "query": "<a>"})]), ANSWER[0]]
    request = {"max_tokens": 60}
    with (
        llama_server(gguf_of(family_export(family)), "--ctx-size", "2048") as address,
        httpx.Client(trust_env=False) as client,
    ):
        body = request | {"messages": to_wire(messages), "tools": [tool]}
        rendered = client.post(address.replace("v1", "apply-template"), json=body).json()["prompt"]
        answer = client.post(f"{address}/chat/completions", json=request | {"messages": [QUESTION], "tools": [TOOL]})
        sampling = client.get(address.replace("v1", "props")).json()["default_generation_settings"]["params"]
    assert [sampling[name] for name in ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")] == [0, 0, 1, 0, 1]
    assert rendered == chat.render(messages, [tool], False, prompt=True).removeprefix("<|begin_of_text|>")
    assert calls_in(from_wire(answer.json()["choices"][0]["message"])) == calls_in(CALL)


NAMES = st.sampled_from(["a", "b", "Z", "é", "type", "default"])
SCALARS = st.none() | st.booleans() | st.sampled_from([0, 7, -1.5, 2.0, 1e6, "", "x <y>"])
VALUES = st.recursive(
    SCALARS, lambda one: st.lists(one, max_size=2) | st.dictionaries(NAMES, one, max_size=2), max_leaves=4
)


def schemas(inner):
    """With their keys in any order."""
    keys = {
        "type": st.sampled_from(["string", "object", ["integer"], ["string", "null"]]),
        "description": st.sampled_from(["", "What."]),
        "enum": st.lists(VALUES, max_size=2),
        "required": st.lists(NAMES, unique=True, max_size=2),
        "items": inner,
        "anyOf": st.lists(inner, max_size=2),
        "properties": st.dictionaries(NAMES, inner, max_size=3),
        **dict.fromkeys(("default", "additionalProperties", "title"), VALUES),
    }
    return st.fixed_dictionaries({}, optional=keys).flatmap(lambda one: st.permutations(list(one.items()))).map(dict)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(
    parameters=schemas(schemas(st.just({"type": "string", "default": "x"}))), arguments=st.dictionaries(NAMES, VALUES)
)
def test_in_ollamas_form_any_schema_and_call_are_rendered_as_in_training(ollama, served, family, parameters, arguments):
    chat, name, bos = served(family, False)
    chat = copy.copy(chat)
    chat.ollama_form = True
    parameters = {key: value for key, value in parameters.items() if key != "type"} | {"type": "object"}
    tools = [{"type": "function", "function": {"strict": True, "parameters": parameters, "name": "f"}}, SEARCH]
    messages = [SYSTEM, SYSTEM, GREETING[0], QUESTION, assistant_message("", [Action("f", arguments)]), ANSWER[0]]
    assert_same_prompt(ollama, (chat, name, bos), messages, tools)
