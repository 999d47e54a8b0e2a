"""Faults planted in real builds, and the mathematics that finds them."""

import json
import math
import os
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import localrl
from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message
from localrl.data.conversations import Conversation
from localrl.export.check import in_transformers, reference
from localrl.export.check.in_vllm import spread
from localrl.export.check.probes import Probes, choose_probes
from localrl.export.check.reference import Reference
from localrl.models import adapted
from tests.support.families import overrides
from tests.support.models import read_gguf, small_tokenizer

NO_PROBES = Probes([], [], [])
CHAT = ChatFormat(small_tokenizer(["one two"]))


@pytest.fixture
def builds(family_export, tmp_path):
    return shutil.copytree(family_export("chatml") / "export", tmp_path / "export")


@pytest.fixture(scope="module")
def without_adapter(family_export, tmp_path_factory):
    folder, out = family_export("chatml"), tmp_path_factory.mktemp("bare")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapted.AdaptedModel, "merged", adapted.AdaptedModel._unmerged)
        localrl.export_model(
            folder / "adapter", [*overrides(folder), "export.to=merged,f16,fp8", "export.check=false"], out
        )
    return out


@pytest.fixture
def problems(family_export, builds):
    def recheck(preset):
        folder = family_export("chatml")
        with pytest.raises(localrl.CheckError) as failure:
            localrl.export_model(
                folder / "adapter", [*overrides(folder), f"export.to={preset}"], builds, check_only=True
            )
        *others, build = failure.value.result["builds"]
        assert all(other["ok"] for other in others)
        assert build["ok"] is False
        assert build in json.loads((builds / "check.json").read_text())["builds"]
        return " ".join(build["problems"])

    return recheck


def replace(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))


def gguf_in(builds):
    return builds / "gguf/base-f16.gguf"


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["merged", "f16", "fp8"])
def test_a_build_without_the_adapter_fails(builds, without_adapter, problems, preset):
    for name in ("merged", "gguf", "fp8"):
        shutil.copytree(without_adapter / name, builds / name, dirs_exist_ok=True)
    assert "lacks the adapter" in problems(preset)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["merged", "f16", "fp8"])
def test_a_wrong_stop_token_fails(builds, problems, preset):
    if preset == "f16":
        field = read_gguf(gguf_in(builds), "r+")["tokenizer.ggml.eos_token_id"]
        field.parts[field.data[0]][0] = 0
    else:
        (builds / preset / "generation_config.json").write_text('{"eos_token_id": 0}')
    assert "stop token" in problems(preset)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["merged", "f16", "fp8"])
def test_a_wrong_template_fails(builds, problems, preset):
    replace(gguf_in(builds) if preset == "f16" else builds / preset / "chat_template.jinja", b"SmolLM,", b"Someone")
    assert re.search("chat template.*SmolLM.*Someone", problems(preset))


@pytest.mark.parametrize("preset", ["merged", "f16", "fp8"])
def test_a_truncated_file_fails(builds, problems, preset):
    path = gguf_in(builds) if preset == "f16" else builds / preset / "model-00001.safetensors"
    os.truncate(path, path.stat().st_size - 1000)
    assert "cannot load" in problems(preset)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'PARAMETER stop "<|im_end|>"', b'PARAMETER stop "</s>"', "lacks the stop token"),
        (b"PARAMETER top_k", b'PARAMETER stop " day"\nPARAMETER top_k', "where llama.cpp answers"),
        (b"FROM ../gguf/", b"FROM ../other/", "FROM line"),
        (b"named SmolLM", b"named Someone", "not the training prompt"),
        (b"TEMPLATE ", b"LICENSE ", "not the training prompt"),  # A bare FROM, for which Ollama guesses.
        (b"{{- if .ToolCalls }}", b"{{- if .ToolCalls }}{{ if false }}<call>{{ end }}", "where llama.cpp answers"),
    ],
)
def test_a_wrong_modelfile_fails(builds, ollama, problems, old, new, cause):
    replace(builds / "ollama/Modelfile", old, new)
    assert cause in problems("f16,ollama")


def test_a_build_too_large_to_load_is_checked_layer_by_layer(
    family_export, builds, without_adapter, problems, monkeypatch
):
    whole = {build["name"]: build for build in json.loads((builds / "check.json").read_text())["builds"]}
    monkeypatch.setattr(in_transformers, "fits_in_memory", lambda folder: False)
    folder = family_export("chatml")
    settings = [*overrides(folder), "export.to=merged,fp8"]
    for build in localrl.export_model(folder / "adapter", settings, builds, check_only=True)["builds"]:
        assert build["runtime"] == "transformers, layer by layer"
        assert build["kl"] == pytest.approx(whole[build["name"]]["kl"], rel=0.05)
    shutil.copytree(without_adapter / "fp8", builds / "fp8", dirs_exist_ok=True)
    assert "lacks the adapter" in problems("fp8")
    os.truncate(builds / "merged/model-00001.safetensors", 5000)
    assert "cannot load" in problems("merged")


def test_fidelity_by_hand():
    trained, other = (
        torch.tensor([[0.5, 0.25, 0.25], [0.01, 0.01, 0.98]]),
        torch.tensor([[0.5, 0.4, 0.1], [0.6, 0.2, 0.2]]),
    )
    fidelity = Reference.of(NO_PROBES, "", trained.log(), frozenset({2})).compare(other.log())
    first = 0.25 * math.log(0.25 / 0.4) + 0.25 * math.log(2.5)
    second = 0.01 * math.log(0.01 / 0.6) + 0.01 * math.log(0.05) + 0.98 * math.log(4.9)
    assert (fidelity.kl, fidelity.top1, fidelity.stopping) == (pytest.approx((first + second) / 2), 0.5, 0.0)


@given(seed=st.integers(0, 1000), sharpness=st.floats(0.1, 30), noise=st.floats(0, 3))
def test_the_kept_tokens_bound_the_whole_kl_from_below(seed, sharpness, noise):
    draws = torch.randn(2, 5, 3 * reference._KEPT_TOKENS, generator=torch.Generator().manual_seed(seed))
    trained, other = sharpness * draws[0], sharpness * draws[0] + noise * draws[1]
    whole = (
        torch.kl_div(other.double().log_softmax(1), trained.double().log_softmax(1), log_target=True).sum().item() / 5
    )
    kl = Reference.of(NO_PROBES, "", trained, frozenset({0})).compare(other).kl
    assert 0 <= kl <= whole + 1e-9
    assert sharpness < 10 or kl == pytest.approx(whole, rel=0.01, abs=1e-9)


def test_long_prompts_stretch_the_budget_and_the_last_turn_is_asked_too():
    opening = [{"role": "user", "content": "z" * 1000}]
    turn = [assistant_message("z" * 7), {"role": "user", "content": "z" * 200}]
    episode = Conversation("", [(opening + turn * number, turn[0]) for number in range(10)], ())
    probes = choose_probes([episode] * 100, CHAT, 2048, 8192)
    assert len(probes.rows) > 1
    assert sum(map(len, probes.places)) >= 64
    assert len(probes.prompts(CHAT)[-1].messages) == 19


def test_vllms_likeliest_tokens_become_a_distribution():
    assert spread([(3, math.log(0.6)), (0, math.log(0.2))], 4).exp().tolist() == pytest.approx([0.2, 0.1, 0.1, 0.6])


@given(
    lengths=st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=4), min_size=1), budget=st.integers(64, 3000)
)
def test_probes_fit_their_budget_and_end_at_a_stop(lengths, budget):
    conversations = []
    for replies in lengths:
        messages, exchanges = [], []
        for length in replies:
            messages.append({"role": "user", "content": "one"})
            exchanges.append((list(messages), assistant_message("z" * length)))
            messages.append(exchanges[-1][1])
        conversations.append(Conversation("", exchanges, ()))
    probes = choose_probes(conversations, CHAT, budget, 4096)
    assert len(probes.rows) == 1 or len(probes.rows) * max(map(len, probes.rows)) <= 4 * budget
    assert sum(map(len, probes.places)) <= 512 + len(probes.rows)
    for row, places in zip(probes.rows, probes.places, strict=True):
        assert places == sorted(set(places))
        assert {CHAT.tokenizer.decode([row[place + 1]]) for place in places} <= {"z", "<|im_end|>"}
        assert row[places[-1] + 1] in CHAT.stop_ids
