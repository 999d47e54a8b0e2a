"""The manual's table of families. Each row is what a tiny model with the family's template does in a whole run."""

import json
import re
import shutil
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import localrl
from localrl.runs.logs import read_metrics
from tests.support.families import ANSWER, CALL, GREETING, QUESTION, TOOL
from tests.support.models import SMOL, family_tokenizer, random_model
from tests.support.templates import MISTRAL_7B, NEMO, sentencepiece_tokenizer, template_of, with_template

pytestmark = pytest.mark.slow
PAGE = Path(__file__).parents[2] / "docs/how-to/models.md"
WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_3 = {"sliding_window": 16, "num_hidden_layers": 6, "query_pre_attn_scalar": 16}  # Every sixth layer sees all.
GEMMA_4 = {"final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 16, "global_head_dim": 32}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "Qwen2.5": ("qwen2_5", "qwen2", "qwen3", "<|im_end|>", {}),
    "Qwen3": ("qwen3", "qwen3", "qwen3", "<|im_end|>", {}),
    "Qwen3.5": ("qwen3_5_think", "qwen3_5_text", "qwen3.5", "<|im_end|>", {"full_attention_interval": 2}),
    "QwQ": ("Qwen-QwQ-32B", "qwen2", "qwen3", "<|im_end|>", {}),
    "R1 distils": ("deepseek_r1_distill", "llama", "smol", "<\uff5cend\u2581of\u2581sentence\uff5c>", {}),
    "Llama 3.1 and 3.2": ("llama3_2", "llama", "smol", "<|eot_id|>", {}),
    "Mistral 7B v0.3": (MISTRAL_7B, "mistral", "mistral", None, {"sliding_window": None}),
    "Mistral Nemo": (NEMO, "mistral", "smol", "</s>", {"sliding_window": None}),
    "Ministral 3": ("mistralai-Ministral-3-14B-Reasoning-2512", "ministral3", "smol", "</s>", {}),
    "Gemma 3": ("gemma3", "gemma3_text", "gemma", None, GEMMA_3),
    "Gemma 4": ("gemma4", "gemma4_text", "gemma", None, WINDOWS | GEMMA_4),
    "Phi-3 and 3.5": ("phi3_5", "phi3", "phi", None, {"sliding_window": 262144}),
    "Phi-4": ("phi4", "phi3", "smol", "<|im_end|>", {}),
    "Phi-4-mini": ("phi4-mini", "phi3", "smol", "<|end|>", {"sliding_window": 262144}),
    "SmolLM3": ("HuggingFaceTB-SmolLM3-3B", "smollm3", "smol", "<|im_end|>", {}),
}
"""The template, the architecture, the vocabulary, the stop token, and what the configuration has besides."""
WITH_VISION = {"ministral3": "mistral3", "gemma3_text": "gemma3", "gemma4_text": "gemma4"}


def table():
    rows = [line.strip("| ").split(" | ") for line in re.findall(r"^\|.*(?:yes|no|added) \|$", PAGE.read_text(), re.M)]
    return {name: cells for name, *cells in rows}


def save_model(family, folder):
    name, architecture, vocabulary, eos, changes = FAMILIES[family]
    if vocabulary in ("gemma", "phi", "mistral"):
        tokenizer = sentencepiece_tokenizer(template_of(name), folder, vocabulary)
    else:
        plain = (
            transformers.AutoTokenizer.from_pretrained(SMOL) if vocabulary == "smol" else family_tokenizer(vocabulary)
        )
        tokenizer = with_template(plain, template_of(name), bos_token="<s>", eos_token=eos)
    changes = changes | {"pad_token_id": None, "bos_token_id": tokenizer.bos_token_id}
    if architecture == "gemma4_text":
        changes |= {"vocab_size_per_layer_input": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    model = random_model(architecture, tokenizer, **changes)
    if whole := WITH_VISION.get(architecture):  # As it is published.
        config = transformers.AutoConfig.for_model(whole, text_config=model.config.to_dict(), vision_config=VISION)
        config.tie_word_embeddings = model.config.tie_word_embeddings
        model = transformers.AutoModelForImageTextToText.from_config(config)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def recipe_for(folder):
    system = {"role": "system", "content": "Be brief."}
    thoughtful = [GREETING[0], GREETING[1] | {"reasoning_content": "Greet back."}]
    rows = [{"messages": [system, QUESTION, CALL, *ANSWER], "tools": [TOOL]}, {"messages": thoughtful}]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "tasks.jsonl").write_text("\n".join(json.dumps({"prompt": f"Count to {n}."}) for n in range(3)))
    (folder / "reward.py").write_text("def place(completions, **_):\n    return list(range(len(completions)))\n")
    recipe = {
        "model": {"name": "./base", "precision": "float32", "max_length": 2048, "gradient_checkpointing": False},
        "env": {"name": "prompts", "tasks": "tasks.jsonl", "system": "Be brief."},
        "agent": {"max_reply_tokens": 4},
        "sft": {"data": "data.jsonl", "epochs": 3, "accumulation": 2, "learning_rate": 1e-2},
        "grpo": {"steps": 1, "tasks_per_step": 1, "group_size": 2, "rewards": {"place": {"file": "reward.py"}}},
    }
    recipe["grpo"]["validate_every"] = 0
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe))
    return path


def test_the_table_has_the_families_that_are_tested():
    assert list(table()) == list(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_and_exports_as_the_table_and_the_plan_say(family, tmp_path, monkeypatch, capsys):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH")
    save_model(family, tmp_path / "base")
    recipe, run = recipe_for(tmp_path), tmp_path / "run"
    gets = {name: cause is None for name, cause in localrl.plan(recipe, ["export.to=f16"])["support"].items()}
    summary = localrl.run(recipe, [f"export.to={'f16,ollama' if gets['ollama'] else 'f16'}"], out=run)
    sft, grpo = (load_file(run / stage / "adapter/adapter_model.safetensors") for stage in ("sft", "grpo"))
    (step,) = (row for row in read_metrics(run / "metrics.jsonl") if row["stage"] == "grpo")
    assert step["sampler_gap"] < 1e-4
    builds = {one["format"]: one["ok"] for one in json.loads((run / "export/check.json").read_text())["builds"]}
    assert (summary["backend"]["sampler"] == "shared") == gets["shared_prefixes"]
    found = [
        any(weight.any() for name, weight in sft.items() if "lora_B" in name)
        and any(not torch.equal(sft[name], grpo[name]) for name in sft),
        "added" if "has no tools" in " ".join(capsys.readouterr().err.split()) else gets["tools"],
        gets["thinking"],
        gets["shared_prefixes"],
        builds["gguf"],
        builds.get("ollama", False),
    ]
    assert [{True: "yes", False: "no"}.get(one, one) for one in found] == table()[family]
    if family == "Llama 3.1 and 3.2":
        on_another_day(run, monkeypatch)


def on_another_day(run, monkeypatch):
    """Llama 3.2's template has the date. At any moment, one of these two zones is in another day than this machine."""
    zones = {"Etc/GMT-14": 14, "Etc/GMT+12": -12}
    days = {zone: (datetime.now(UTC) + timedelta(hours=hours)).date() for zone, hours in zones.items()}
    zone = next(zone for zone, day in days.items() if day != datetime.now().date())
    with monkeypatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        builds = localrl.export_model(run, ["export.to=f16,ollama"], check_only=True)["builds"]
    time.tzset()
    assert [build["ok"] for build in builds] == [True, True]
