"""The export command: what it writes, what it refuses, and what a failure leaves."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import localrl
from localrl.export import fp8
from localrl.export.check.reference import Reference
from localrl.harness.experience import Experience
from localrl.models import adapted
from localrl.recipe.lookup import bundled
from localrl.runs.logs import read_metrics
from tests.support import commands
from tests.support.families import overrides
from tests.support.models import random_model, read_gguf


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def listed(folder):
    return json.loads((folder / "check.json").read_text())["builds"]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "check.json"}


@pytest.mark.slow
def test_a_run_is_exported_with_its_card_and_harness(run, tmp_path):
    saved = (run / "grpo/reference.safetensors").read_bytes()
    result = commands.localrl("export", run, "--to", "merged,FP8", "--play", "8", "--json")
    assert result.exit_code == 0, result.stderr
    assert "Recording" not in result.stderr
    assert (run / "grpo/reference.safetensors").read_bytes() == saved
    merged, quantized = builds = json.loads(result.stdout)["builds"]
    assert builds == listed(run / "export")
    assert merged["kl"] < quantized["kl"] < quantized["kl_base"] / 4
    summary = json.loads((run / "summary.json").read_text())
    assert merged["play"]["success"] == merged["play"]["trained_success"] == summary["eval"]["grpo"]["success"]

    card = (run / "export/README.md").read_text()
    prompts = json.loads((run / "export/harness/prompts.json").read_text())
    assert f"**grpo (this one)** | 8 | {summary['eval']['grpo']['success']:.1%}" in card
    assert prompts["system"] in card
    assert [tool["function"]["name"] for tool in prompts["tools"]] == ["act", "track", "commit", "recall", "note"]
    assert Experience.load(run / "export/harness/experience.json").digest in card
    texts = [path for path in (run / "export").rglob("*") if path.suffix in (".md", ".json", ".yaml")]
    assert [path for path in texts if str(tmp_path.parent) in path.read_text()] == []

    moved = shutil.move(run / "export", tmp_path / "elsewhere")
    shutil.rmtree(run)
    scores = [localrl.evaluate(moved / build, ["model.precision=float32"])["merged"] for build in ("merged", "fp8")]
    assert scores[0]["splits"] == summary["eval"]["grpo"]["splits"]
    assert scores[1]["splits"]["seen"]["outcomes"] == quantized["play"]["outcomes"]


def test_the_log_probs_that_a_run_saves_are_those_that_streaming_finds(run):
    saved = Reference.load(run / "grpo/reference.safetensors")
    (run / "grpo/reference.safetensors").unlink()
    localrl.export_model(run, "export.to=merged")
    streamed = Reference.load(run / "export/reference.safetensors")
    assert streamed.probes == saved.probes
    assert streamed.kl_base == pytest.approx(saved.kl_base, rel=1e-3)
    assert torch.allclose(streamed.logprobs, saved.logprobs, atol=1e-3)


def test_fp8_has_a_scale_for_each_channel_and_leaves_embeddings_and_head(family_export):
    folder = family_export("qwen3") / "export"
    merged, built = (load_file(folder / name / "model-00001.safetensors") for name in ("merged", "fp8"))
    projections = {name for name in merged if name.endswith("_proj.weight")}
    assert built.keys() == merged.keys() | {f"{name}_scale" for name in projections}
    assert all(torch.equal(built[name], merged[name]) for name in merged.keys() - projections)
    for name in projections:
        weight, scale = merged[name].bfloat16(), built[f"{name}_scale"]
        assert torch.equal(scale, weight.abs().amax(dim=1, keepdim=True) / 448)
        assert torch.equal(built[name].float(), (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float())
    config = json.loads((folder / "fp8/config.json").read_text())["quantization_config"]
    group = config["config_groups"]["group_0"]
    assert (config["quant_method"], config["format"], config["ignore"]) == (
        "compressed-tensors",
        "float-quantized",
        ["lm_head"],
    )
    assert (group["weights"]["strategy"], group["input_activations"]["dynamic"]) == ("channel", True)


@pytest.mark.slow
def test_only_what_is_missing_or_touched_is_built_again(run):
    localrl.export_model(run, "export.to=merged")
    again = commands.localrl("export", run, "--to", "merged")
    assert "Merging" not in again.stderr
    assert "passed" in again.stdout
    os.truncate(run / "export/merged/model-00001.safetensors", 10)
    assert "Merging" in commands.localrl("export", run, "--to", "merged").stderr
    played = commands.localrl("export", run, "--play", "2")
    assert ("Merging" in played.stderr, "Checking merged" in played.stderr) == (False, True)
    other = commands.localrl(
        "export", run / "sft/adapter", "--to", "fp8", "export.check=false", "--out", run / "export"
    )
    assert "earlier adapter: merged" in other.stderr
    assert "merged" not in (run / "export/README.md").read_text().partition("## Builds")[2]


@pytest.mark.slow
def test_an_edited_card_is_kept(run):
    localrl.export_model(run, "export.to=merged")
    card = run / "export/README.md"
    card.write_text(mine := card.read_text().replace("## Scores", "My words.\n\n## Scores"))
    assert "has been edited" in commands.localrl("export", run, "--to", "fp8").stderr
    assert card.read_text() == mine


def test_a_wrong_base_fails_against_the_runs_log_probs(run, apprentice, tmp_path):
    localrl.export_model(run, "export.to=merged")
    other = tmp_path / apprentice.name
    random_model("llama", AutoTokenizer.from_pretrained(apprentice), other)
    with pytest.raises(localrl.InputError, match="other weights"):
        localrl.export_model(run, f"model.name={other}")
    for mark in run.glob("*/adapter/training.json"):  # As release 0.1 wrote it, with no record of the base.
        mark.write_text(json.dumps(json.loads(mark.read_text()) | {"base": None}))
    with pytest.raises(localrl.CheckError, match="KL from the trained model"):
        localrl.export_model(run, f"model.name={other}")
    random_model("qwen3_moe", AutoTokenizer.from_pretrained(apprentice), other, num_experts=2, moe_intermediate_size=8)
    with pytest.raises(localrl.InputError, match="mixture of experts"):
        localrl.export_model(run, f"model.name={other}")


@pytest.mark.slow
def test_a_build_that_fails_is_withheld_and_the_earlier_one_stays(run, monkeypatch):
    localrl.export_model(run, "export.to=merged")
    before = snapshot(run / "export")
    monkeypatch.setattr(adapted.AdaptedModel, "merged", adapted.AdaptedModel._unmerged)
    result = commands.localrl("export", run, "--to", "merged", "export.merge_base=dequantized")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert "lacks the adapter" in result.stderr
    assert snapshot(run / "export") == before
    assert [(build["path"], build["ok"]) for build in listed(run / "export")] == [("merged", True), (None, False)]


@pytest.mark.slow
def test_a_run_whose_export_fails_still_shows_its_scores(run, monkeypatch):
    monkeypatch.setattr(adapted.AdaptedModel, "merged", adapted.AdaptedModel._unmerged)
    result = commands.localrl("run", run / "recipe.yaml", "export.to=merged")
    assert result.exit_code == 1
    assert "GRPO" in result.stdout
    assert "FAILED" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))])
def test_an_interrupted_export_leaves_nothing_half_written(run, monkeypatch, failure):
    localrl.export_model(run, "export.to=fp8")
    before = snapshot(run / "export")

    def fail(*arguments, **options):
        raise failure

    monkeypatch.setattr(fp8, "quantize", fail)
    assert commands.localrl("export", run, "--to", "fp8", "export.merge_base=original").exit_code == 1
    assert snapshot(run / "export") == before


@pytest.mark.parametrize(
    ("script", "cause"),
    [("sys.exit('unknown model')", "unknown model"), ("open(sys.argv[3], 'w').write('GGUF')", "cannot load")],
)
def test_a_failed_conversion_leaves_no_file(run, tmp_path, script, cause):
    (tmp_path / "convert_hf_to_gguf.py").write_text(f'import sys\nKNOWN = "LlamaForCausalLM"\n{script}')
    result = commands.localrl("export", run, "--to", "f16,ollama", f"export.converter={tmp_path}")
    assert result.exit_code == 1
    assert cause in result.stderr
    assert sorted(path.name for path in (run / "export").iterdir()) == [".lock", "check.json"]


def test_too_little_disk_is_refused_before_any_work(run, tiny_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    for arguments in (["export", run], ["run", tiny_recipe, "export.to=fp8", "--out", tmp_path / "new"]):
        result = commands.localrl(*arguments)
        assert (result.exit_code, "GB of disk" in result.stderr) == (2, True)
    assert not (tmp_path / "new/episodes").exists()


def test_bad_input_is_named(run, tmp_path):
    presets = {
        "key": "format: gguf\nmaxkl_share: 0.1",
        "odd": "format: fp8\ntype: q8_0",
        "q8": "format: gguf\nmax_kl_share: 0.5",
    }
    presets |= {"quote": 'format: ollama\nparameters: {stop: "a\\nFROM b"}', "lost": "format: ollama\ntemplate: gone"}
    for name, text in presets.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    for arguments, cause in [
        ([run, "--to", "q4km"], "Did you mean 'q4_k_m'?"),
        ([run, "--to", ""], "export.to"),
        ([run, "--to", tmp_path / "key.yaml"], "Did you mean 'max_kl_share'?"),
        ([run, "--to", tmp_path / "odd.yaml"], "does not apply"),
        ([run, "--to", tmp_path / "quote.yaml"], "no quotes or line breaks"),
        ([run, "--to", tmp_path / "lost.yaml"], "Cannot read"),
        ([run, "--to", f"gguf,{tmp_path / 'q8.yaml'}"], "two different presets"),
        ([run, "--register", "-rf x"], "must be a name"),
        ([run, "--push", "a/b/c"], "Cannot push"),
        ([run, "--to", "fp8", "--check-only"], "There is no"),
        ([run, "--to", "fp8", "--out", run], "holds other files"),
        ([tmp_path], "neither a run folder nor"),
    ]:
        result = commands.localrl("export", *arguments)
        assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


def test_every_bundled_preset_is_in_the_manual():
    manual = (bundled("export")["fp8"].parents[1] / "docs/how-to/export.md").read_text()
    assert [name for name in bundled("export") if f"`{name}`" not in manual] == []


def test_without_ollama_the_modelfile_is_said_to_be_unchecked(family_export, tmp_path, monkeypatch):
    folder = family_export("chatml")
    builds = shutil.copytree(folder / "export", tmp_path / "export")
    (tmp_path / "mine.yaml").write_text("format: ollama\ntemplate: mine.txt\nparameters: {temperature: 0.5, stop: END}")
    (tmp_path / "mine.txt").write_text("{{ .Prompt }}")
    monkeypatch.setenv("PATH", "")
    arguments = ["export", folder / "adapter", *overrides(folder), "--out", builds]
    result = commands.localrl(*arguments, "--to", f"f16,{tmp_path / 'mine.yaml'}")
    assert (result.exit_code, listed(builds)[-1]["ok"]) == (0, None)
    assert "Ollama is not installed here" in result.stdout
    assert (builds / "ollama/Modelfile").read_text().splitlines()[1:] == [
        "FROM ../gguf/base-f16.gguf",
        'PARAMETER stop "<|im_end|>"',
        'PARAMETER stop "END"',
        "PARAMETER num_ctx 2048",
        "PARAMETER temperature 0.5",
        'TEMPLATE """{{ .Prompt }}"""',
    ]
    assert commands.localrl(*arguments, "--register", "mine").exit_code == 2

    edited = (builds / "ollama/Modelfile").read_text() + "PARAMETER seed 1\n"
    (builds / "ollama/Modelfile").write_text(edited)
    assert "gguf-f16" in commands.localrl(*arguments, "--check-only").stdout
    assert commands.localrl(*arguments, "--to", "f16,ollama").exit_code == 0
    (builds / "ollama/Modelfile").write_text("A second edit.")
    (builds / "ollama/notes.txt").write_text("Mine.")
    assert commands.localrl(*arguments, "--to", "f16,ollama").exit_code == 0
    kept = [(builds / name).read_text() for name in ("Modelfile.edited", "Modelfile.edited-2", "ollama/notes.txt")]
    assert kept == [edited, "A second edit.", "Mine."]


def test_sft_on_tool_calls_exports_the_template_that_it_trained_with(public_data, smol_shaped, tmp_path):
    data = str(public_data / "sft/openai_tool_calls_stock.jsonl")
    recipe = {"model": {"name": str(smol_shaped)}, "sft": {"data": [data], "learning_rate": 0.01}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe))
    localrl.run(tmp_path / "r.yaml", out=tmp_path / "run")
    first, *_, last = read_metrics(tmp_path / "run/metrics.jsonl")
    assert last["loss"] < first["loss"]
    gguf, modelfile = localrl.export_model(tmp_path / "run", "export.to=ollama")["builds"]
    assert modelfile["ok"] is (True if shutil.which("ollama") else None)
    template = AutoTokenizer.from_pretrained(tmp_path / "run/sft/adapter").chat_template
    assert read_gguf(tmp_path / "run/export" / gguf["path"])["tokenizer.chat_template"].contents() == template
    assert "<tool_call>" in template
