import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import localrl
from localrl.models import weights
from localrl.models.adapted import AdaptedModel
from localrl.recipe.model import ModelSettings
from tests.support.models import perturb, random_model, relative_error, small_tokenizer, tuned_policy

IDS = torch.arange(40)[None]
UNQUANTIZED = "model.quantization=none"


def merge(adapter, out, *overrides):
    (build,) = localrl.export_model(adapter, ["export.to=merged", *overrides], out)["builds"]
    model, report = AutoModelForCausalLM.from_pretrained(out / "merged", dtype="float32", output_loading_info=True)
    assert not any(report.values())
    return model, build


def peft_adapter(base, folder, **config):
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.03 * torch.randn(weight.shape)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_5_text"])
@torch.no_grad()
def test_the_merged_model_is_the_one_trained_in_nf4(random_models, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(weights, "_SHARD_BYTES", 50_000)
    policy = tuned_policy(random_models[architecture])
    perturb(policy, size=0.02)
    policy.save(tmp_path / "adapter")
    merged, build = merge(tmp_path / "adapter", tmp_path / "out")
    assert len(list((tmp_path / "out/merged").glob("*.safetensors"))) > 1
    trained = policy.model(input_ids=IDS).logits
    assert relative_error(merged(IDS).logits, trained) < 0.005
    assert build["merge_base"]["chosen"] == "dequantized"
    assert build["merge_base"]["kl"]["original"] > 100 * build["merge_base"]["kl"]["dequantized"]

    settings = policy.settings.model_copy(update={"adapter": str(tmp_path / "adapter")})
    with AdaptedModel(settings).running() as streamed:
        assert relative_error(streamed(IDS).logits, trained) < 1e-4
        assert all(weight.is_meta for name, weight in streamed.named_parameters() if "lora_" not in name)
    with AdaptedModel(settings).running(adapter=False) as streamed, policy.model.disable_adapter():
        assert relative_error(streamed(IDS).logits, policy.model(input_ids=IDS).logits) < 1e-4


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"trainable_token_indices": [1, 5]},
        {"trainable_token_indices": {"embed_tokens": [1, 5], "lm_head": [3]}},
        {"ensure_weight_tying": True, "modules_to_save": ["embed_tokens"]},
        {"ensure_weight_tying": True, "target_modules": ["embed_tokens", "q_proj"]},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_trained_token_rows_and_tied_layers_are_merged(tmp_path, config, tied):
    random_model("llama", small_tokenizer(["a"]), tmp_path / "base", tie_word_embeddings=tied)
    trained = peft_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter", **config)
    merged, _ = merge(tmp_path / "adapter", tmp_path / "out", UNQUANTIZED)
    assert relative_error(merged(IDS).logits, trained(IDS).logits) < 0.005


def test_the_original_base_is_chosen_where_it_measures_nearer(tiny_run, tmp_path):
    """As if the run had not quantized its base after all: the saved log-probs decide, and not the recipe."""
    from localrl.export.check.reference import Reference

    run = shutil.copytree(tiny_run, tmp_path / "run")
    saved = Reference.load(run / "grpo/reference.safetensors")
    base = json.loads((run / "grpo/adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run / "grpo/adapter")
    other = Reference.of(saved.probes, saved.made_from, saved.probes.logits(model), frozenset(saved.stop_ids))
    with model.disable_adapter():
        kl_base = other.compare(saved.probes.logits(model)).kl
        replace(other, kl_base=kl_base).save(run / "grpo/reference.safetensors")
    merged, build = merge(run, run / "export")
    assert build["merge_base"]["chosen"] == "original"
    assert relative_error(merged(IDS).logits, model(IDS).logits) < 0.005


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "lora_dropout": 0.5},
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 64}},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "norm"]},
        {"target_modules": ["v_proj", "embed_tokens", "lm_head"]},
    ],
)
@torch.no_grad()
def test_any_lora_adapter_merges_as_peft_runs_it(random_models, tmp_path, config):
    random_model(
        "qwen3", AutoTokenizer.from_pretrained(random_models["qwen3"]), tmp_path / "base", tie_word_embeddings=True
    )
    model = peft_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter", **config)
    merged, build = merge(tmp_path / "adapter", tmp_path / "out", UNQUANTIZED)
    assert relative_error(merged(IDS).logits, model(IDS).logits) < 0.005
    assert build["merge_base"]["chosen"] == "original"


@torch.no_grad()
def test_an_adapter_brings_its_own_tokens_and_template(random_models, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(random_models["llama"])
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<|done|>")
    base = AutoModelForCausalLM.from_pretrained(random_models["llama"])
    base.resize_token_embeddings(len(tokenizer))
    model = peft_adapter(base, tmp_path / "adapter", modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    merged, _ = merge(tmp_path / "adapter", tmp_path / "out", UNQUANTIZED)
    assert relative_error(merged(IDS).logits, model(IDS).logits) < 0.005
    assert tokenizer.eos_token_id in merged.generation_config.eos_token_id
    assert AutoTokenizer.from_pretrained(tmp_path / "out/merged").chat_template == tokenizer.chat_template


@torch.no_grad()
def test_a_base_that_is_stored_in_4_bits_is_unpacked(random_models, tmp_path):
    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(random_models["llama"], quantization_config=packing).save_pretrained(
        tmp_path / "base"
    )
    AutoTokenizer.from_pretrained(random_models["llama"]).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    trained = peft_adapter(base, tmp_path / "adapter").train()(IDS).logits  # In eval mode, some CPUs repack and round.
    merged, build = merge(tmp_path / "adapter", tmp_path / "out")
    assert relative_error(merged(IDS).logits, trained) < 0.005
    assert build["merge_base"]["chosen"] == "dequantized"


@torch.no_grad()
def test_an_adapter_from_another_tool_is_asked_how_its_base_was_loaded(random_models, tiny_recipe, tmp_path):
    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(random_models["llama"], quantization_config=packing)
    trained = peft_adapter(base, tmp_path / "adapter").train()(IDS).logits
    for recipe in (None, tiny_recipe):
        with pytest.raises(localrl.InputError, match="how its base was loaded"):
            localrl.export_model(tmp_path / "adapter", "export.to=merged", recipe=recipe)
    assert not (tmp_path / "adapter/export").exists()
    merged, _ = merge(tmp_path / "adapter", tmp_path / "out", "model.quantization=nf4")
    assert relative_error(merged(IDS).logits, trained) < 0.005


def test_a_small_update_survives_the_merge_into_a_bfloat16_base(random_models, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(random_models["llama"], dtype="bfloat16")
    base.save_pretrained(tmp_path / "base")
    name = "model.layers.0.mlp.up_proj"
    layer = peft_adapter(base, tmp_path / "adapter", lora_alpha=0.2).get_submodule(f"base_model.model.{name}")
    adapted = AdaptedModel(
        ModelSettings(name=str(tmp_path / "base"), adapter=str(tmp_path / "adapter"), quantization="none")
    )
    weight, update = layer.base_layer.weight.float(), layer.get_delta_weight("default").detach()
    assert relative_error((weight + update).bfloat16().float() - weight, update) > 0.4
    assert relative_error(adapted.merged(f"{name}.weight", "original").float() - weight, update) < 0.15


def rewrite_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_weights(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: rewrite_config(folder, peft_type="PREFIX_TUNING"), "not a LoRA adapter"),
        (lambda folder: rewrite_config(folder, init_lora_weights="pissa_niter_4"), "changes the base"),
        (lambda folder: rewrite_config(folder, layer_replication=[[0, 2]]), "layer_replication"),
        (lambda folder: rewrite_config(folder, r=8), "does not fit"),
        (lambda folder: rewrite_config(folder, base_model_name_or_path=str(folder / "gone")), "no folder"),
        (lambda folder: rewrite_config(folder, base_model_name_or_path=None), "model.name"),
        (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"\0" * 100), "damaged"),
        (lambda folder: rewrite_weights(folder, lambda w: {k: v * torch.nan for k, v in w.items()}), "NaN"),
        (lambda folder: rewrite_weights(folder, lambda w: dict(list(w.items())[1:])), "disagree"),
        (
            lambda folder: rewrite_weights(folder, lambda w: {k.replace(".1.", ".7."): v for k, v in w.items()}),
            "has no",
        ),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(random_models, tmp_path, damage, cause):
    peft_adapter(AutoModelForCausalLM.from_pretrained(random_models["llama"]), tmp_path / "adapter")
    damage(tmp_path / "adapter")
    with pytest.raises(localrl.InputError, match=cause):
        merge(tmp_path / "adapter", tmp_path / "out", UNQUANTIZED)
    assert not (tmp_path / "out/merged").exists()
