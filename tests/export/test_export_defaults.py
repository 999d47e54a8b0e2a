"""With no flags, a build thinks, samples and is instructed as it was when it was scored.

vLLM and Ollama 0.30 cannot be run here, so our output is held against their rules, as read in their source.
"""

import json
import shlex
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

import localrl
from localrl.export import card as model_card
from localrl.export import defaults
from localrl.export.ollama import server
from localrl.export.ollama.modelfile import instructions, modelfile
from localrl.export.ollama.template import go_template
from localrl.export.presets import Preset
from localrl.report import builds
from localrl.report.reading import read_run
from tests.support import commands
from tests.support.families import FAMILIES, QUESTION, family_chat, overrides
from tests.support.models import read_gguf
from tests.support.serving import served


def commands_in(card):
    return [shlex.split(line) for block in card.split("```sh\n")[1:] for line in block.split("```")[0].splitlines()]


def rendered(tokenizer, **options):
    return tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False, **options)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_model_trained_with_thinking_off_does_not_think(family_export, family):
    folder, chat = family_export(family) / "export", family_chat(family)
    off, on = (chat.render([QUESTION], (), thinking, prompt=True) for thinking in (False, True))
    for build in ("merged", "fp8"):
        tokenizer = AutoTokenizer.from_pretrained(folder / build)
        assert (rendered(tokenizer), rendered(tokenizer, enable_thinking=True)) == (off, on)
    # Ollama 0.30 takes this template for Qwen3, and like llama-server asks it to think.
    embedded = read_gguf(folder / "gguf/base-f16.gguf")["tokenizer.chat_template"].contents()
    assert rendered(tokenizer, chat_template=embedded, enable_thinking=True) == off != on


def test_a_model_trained_with_thinking_on_thinks_though_its_template_would_not(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ 'on' if enable_thinking else 'off' }}")
    (tmp_path / "generation_config.json").write_text("{}")
    defaults.set_default_thinking(tmp_path, True)
    defaults.fit_to_llama_cpp(tmp_path, True)
    tokenizer = family_chat("chatml").tokenizer
    tokenizer.chat_template = (tmp_path / "chat_template.jinja").read_text()
    assert (rendered(tokenizer), rendered(tokenizer, enable_thinking=False)) == ("on", "off")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_ollama_0_30_sees_that_our_template_reads_a_tools_result(family):
    assert 'eq .Role "tool"' in go_template(family_chat(family), False, "")


@pytest.mark.parametrize(
    ("family", "parser"),
    [("chatml", "hermes"), ("qwen3", "hermes"), ("qwen3.5", "qwen3_coder"), ("llama3.1", "llama3_json")],
)
def test_vllm_is_told_the_form_of_calls_and_nothing_of_the_bases_sampling(family_export, family, parser):
    folder = family_export(family)
    (command,) = (words for words in commands_in((folder / "export/README.md").read_text()) if words[0] == "vllm")
    assert command[-3:] == ["--enable-auto-tool-choice", "--tool-call-parser", parser]
    assert GenerationConfig.from_pretrained(folder / "base").top_k == 20
    read = GenerationConfig.from_pretrained(folder / "export/fp8").to_diff_dict()
    applied = read.keys() & {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"}
    assert ({name: read[name] for name in applied}, read["do_sample"]) == ({"temperature": 0}, False)


def test_a_new_temperature_makes_a_new_build_and_the_commands_serve_the_harness(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    for temperature in (0, 0.7):
        localrl.export_model(run, ["export.to=merged", "export.check=false", f"eval.temperature={temperature}"])
    generation = GenerationConfig.from_pretrained(run / "export/merged")
    generation.validate(strict=True)
    assert (generation.do_sample, generation.temperature, generation.top_k, generation.top_p) == (True, 0.7, 0, 1)
    serve, vllm, _ = commands_in((run / "export/README.md").read_text())
    assert serve == ["localrl", "serve", "merged"]
    (reported,) = builds.runtime_commands(read_run(run, "run")).values()
    assert shlex.split(reported.replace("export/", "")) == vllm

    moved = shutil.move(run / "export", tmp_path / "elsewhere")
    with served(moved / serve[-1]) as running:
        assert running.client.chat.completions.create(model="any", messages=[QUESTION]).choices


def test_the_card_asks_for_a_recipe_where_the_environment_is_the_users_own(tiny_run, tmp_path):
    adapter = shutil.copytree(tiny_run / "grpo/adapter", tmp_path / "adapter")
    settings = ["export={to: merged, check: false}", "model.max_length=2048"]
    localrl.export_model(adapter, settings, recipe="own-tools")
    ours = [words for words in commands_in((adapter / "export/README.md").read_text()) if words[0] == "localrl"]
    assert {tuple(words[-2:]) for words in ours} == {("--recipe", "RECIPE")}


@pytest.mark.parametrize(
    "system",
    ['Be "brief"', " Query:\nFROM users\nPARAMETER stop x\n", 'Say:\n"""\nSYSTEM no', "A\ttab,\u00a0and {{ .X }}"],
)
def test_any_system_message_reaches_ollama_as_text(ollama, family_export, tmp_path, system):
    chat, gguf = family_chat("chatml"), family_export("chatml") / "export/gguf/base-f16.gguf"
    text = modelfile(gguf.name, chat, Preset(format="ollama"), False, "", {}, system)
    assert [line for line in instructions(text).splitlines() if line.startswith("FROM")] == [
        f"FROM ../gguf/{gguf.name}"
    ]
    (tmp_path / "Modelfile").write_text(text.replace("FROM ../gguf", f"FROM {gguf.parent}"))
    ollama.create("system", tmp_path / "Modelfile")
    for given in ([], [{"role": "system", "content": "The client's."}]):
        expected = chat.render([*(given or [{"role": "system", "content": system}]), QUESTION], (), False, prompt=True)
        assert ollama.render({"model": "system", "messages": [*given, QUESTION]}) == expected


def test_a_model_that_calls_the_harness_is_registered_with_its_system_prompt_and_a_command_that_works(
    ollama, family_export, tiny_recipe, tmp_path, monkeypatch
):
    folder, out = family_export("chatml"), tmp_path / "export"
    monkeypatch.setenv("OLLAMA_HOST", ollama.address)
    arguments = ["export", folder / "adapter", *overrides(folder), "--recipe", tiny_recipe, "--out", out, "--to", "f16"]
    (tmp_path / "Modelfile").write_text(f"FROM {folder / 'export/gguf/base-f16.gguf'}")
    ollama.create("someones", tmp_path / "Modelfile")
    refused = commands.localrl(*arguments, "--register", "someones")
    assert (refused.exit_code, "localrl did not make" in refused.stderr) == (2, True)

    result = commands.localrl(*arguments, "--register", "agent")
    assert (result.exit_code, "ollama run" in result.stderr) == (0, False), result.stderr
    assert [build["ok"] for build in json.loads((out / "check.json").read_text())["builds"]] == [True, True]
    server.require_registrable("agent", None)
    system = json.loads((out / "harness/prompts.json").read_text())["system"]
    assert system in ollama.render({"model": "agent", "messages": [QUESTION]})

    with monkeypatch.context() as patch:  # Someone takes the name after it was first checked.
        patch.setattr(model_card, "write_card", lambda *_: ollama.create("taken", tmp_path / "Modelfile"))
        late = commands.localrl(*arguments, "--register", "taken")
    assert (late.exit_code, "localrl did not make" in late.stderr) == (1, True), late.stderr
    assert system not in ollama.render({"model": "taken", "messages": [QUESTION]})

    _, name, address, _, model, _, recipe = shlex.split(result.stderr.rpartition(": ")[2])
    with served(f"{address}#{model}", recipe=recipe) as running:
        reply = running.client.chat.completions.create(model="any", messages=[QUESTION], max_tokens=4)
    assert (name, reply.choices[0].message.role) == ("serve", "assistant")


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        ("[::1]:9", "http://[::1]:9"),
        ("https://box.example/ollama/", "https://box.example/ollama"),
    ],
)
def test_the_printed_address_follows_ollama_host(monkeypatch, host, address):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert server.users_address() == f"{address}/v1"
