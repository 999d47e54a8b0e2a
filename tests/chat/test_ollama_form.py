"""The form of a prompt that Ollama shows, and the runs that are trained on it."""

import json

import pytest

import localrl
from localrl.chat.format import ChatFormat
from localrl.chat.ollama_form import dropped_keys, shown_tools
from localrl.chat.tool_calls import assistant_message
from localrl.commands.run.prompt_form import with_prompt_form
from localrl.recipe.loading import load_recipe
from localrl.records import Action
from localrl.runs.folder import RunFolder
from tests.support.models import small_tokenizer

PARAMETERS = {
    "type": "object",
    "properties": {"limit": {"type": "integer", "default": 5}, "query": {"title": "Query", "type": "string"}},
    "required": ["query"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": PARAMETERS, "strict": True}}]
QUESTION = {"role": "user", "content": "Find tea."}
CALL = assistant_message("", [Action("search", {"limit": 2.0, "query": "tea"})])


def test_what_is_dropped_is_named_and_a_reply_is_learned_in_the_order_that_ollama_shows():
    assert dropped_keys(TOOLS) == ["additionalProperties", "default", "strict", "title"]
    assert dropped_keys(shown_tools(TOOLS)) == []
    chat = ChatFormat(small_tokenizer(["tea"]), tools=True, ollama_form=True)
    prompt, reply = map(chat.decode, chat.target([QUESTION], CALL, TOOLS))
    assert "default" not in prompt and '{"query": "tea", "limit": 2}' in reply


@pytest.mark.parametrize(
    ("recipe", "overrides", "form"),
    [
        ("own-agent", [], True),
        ("own-agent", ["export=null"], True),
        ("own-agent", ["export.to=fp8"], None),
        ("own-agent", ["agent.ollama_form=false"], False),
        ("own-agent", ["sft=null", "grpo=null"], None),
        ("own-tools", ["export=null"], None),
        ("quickstart", [], None),
    ],
)
def test_it_is_chosen_where_tools_are_trained_for_ollama(recipe, overrides, form):
    assert with_prompt_form(load_recipe(recipe, overrides), False).agent.ollama_form is form


@pytest.mark.parametrize("form", [True, None])
def test_an_adapter_brings_the_form_of_its_run(tmp_path, form):
    folder = RunFolder(tmp_path / "run")
    with folder.claimed(load_recipe("quickstart", [f"agent.ollama_form={json.dumps(form)}"])):
        folder.adapter("sft").mkdir(parents=True)
    overrides = ["sft=null", "grpo=null", f"model.adapter={folder.adapter('sft')}"]
    assert with_prompt_form(load_recipe("quickstart", overrides), False).agent.ollama_form is form
    chosen = load_recipe("quickstart", [*overrides, "agent.ollama_form=false"])
    assert with_prompt_form(chosen, False).agent.ollama_form is False


@pytest.mark.slow
def test_data_with_ordinary_schemas_exports_to_ollama_and_the_run_keeps_its_form(smol_shaped, ollama, tmp_path):
    messages = [QUESTION, QUESTION, CALL, {"role": "tool", "content": "Found."}, assistant_message("Here.")]
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": messages, "tools": TOOLS}))
    recipe = {
        "model": {"name": str(smol_shaped), "precision": "float32", "quantization": "none", "max_length": 512},
        "sft": {"data": "data.jsonl", "epochs": 2, "learning_rate": 1e-2},
        "export": {"to": ["f16", "ollama"], "enforce_kl": False},
    }
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    build = localrl.run(tmp_path / "mine.yaml", out=tmp_path / "run")["export"]["builds"][-1]
    assert build["ok"] and build["runtime"].startswith("Ollama")
    localrl.run(tmp_path / "mine.yaml", ["export=null"], tmp_path / "run")
    assert load_recipe(tmp_path / "run/recipe.yaml").agent.ollama_form
