"""Base models, which have no chat template, or were never trained on its tokens."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import localrl
from localrl.chat.tool_calls import string_tool
from localrl.errors import InputError
from localrl.models.frozen import frozen
from localrl.models.policy import Policy
from localrl.recipe.loading import load_recipe
from localrl.recipe.model import ModelSettings
from localrl.runs.logs import read_metrics
from localrl.runtime.loading import Runtime
from tests.support.models import CHATML, perturb, random_model, relative_error, small_tokenizer

TALK = [{"role": "user", "content": "Name a knot."}, {"role": "assistant", "content": "The bowline."}]
SPARE = 40


def recipe_on_a_base(folder, template=None, tied=False, tags=()):
    """The rows of ChatML's tokens are the same as the spare ones, as pre-training leaves them."""
    tokenizer = small_tokenizer(["Name a knot. The bowline. user assistant"])
    tokenizer.add_tokens(list(tags))
    tokenizer.chat_template, tokenizer.eos_token = template, "<|pad|>"
    model = random_model("llama", tokenizer, vocab_size=len(tokenizer) + SPARE, tie_word_embeddings=tied)
    model.model.norm.weight.data.fill_(2)
    for layer in (model.lm_head, model.model.embed_tokens):
        layer.weight.data[[1, 2, *range(-SPARE, 0)]] = layer.weight.data[-1].clone()
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    (folder / "data.jsonl").write_text(json.dumps({"messages": TALK}))
    recipe = {
        "model": {"name": "./base", "precision": "float32", "max_length": 256, "gradient_checkpointing": False},
        "sft": {"data": "data.jsonl", "epochs": 40, "accumulation": 1, "learning_rate": 1e-2},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


@pytest.mark.parametrize(("template", "cause"), [(None, "no chat template"), (CHATML, "never trained on <.im_end.>")])
def test_a_base_model_is_refused_and_told_of_the_setting(tmp_path, template, cause):
    with pytest.raises(InputError, match=f"{cause}.*model.chat_template"):
        localrl.run(recipe_on_a_base(tmp_path, template), out=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(("tied", "quantization"), [(False, "nf4"), (True, "none")])
def test_with_a_template_it_learns_to_stop_and_so_does_its_export(tmp_path, tied, quantization):
    recipe, run = recipe_on_a_base(tmp_path, tied=tied), tmp_path / "run"
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Name a knot.", "answer": "The bowline."}))
    (tmp_path / "reward.py").write_text("def place(completions, **_):\n    return list(range(len(completions)))\n")
    overrides = ["model.chat_template=chatml", f"model.quantization={quantization}", "export.to=merged"]
    overrides += [f"env={{name: prompts, tasks: {tmp_path}/tasks.jsonl, held_out: 0}}", "agent.max_reply_tokens=16"]
    overrides += [f"grpo={{steps: 2, tasks_per_step: 1, kl: 0.1, rewards: {{place: {{file: {tmp_path}/reward.py}}}}}}"]
    localrl.run(recipe, [*overrides, "gates.overlap=1"], out=run)
    assert max(row["sampler_gap"] for row in read_metrics(run / "metrics.jsonl") if row["stage"] == "grpo") < 1e-4
    with Runtime(load_recipe(recipe, overrides[:1])) as runtime:
        prompt, reply = runtime.chat.target(TALK[:1], TALK[1])
    merged = AutoModelForCausalLM.from_pretrained(run / "export/merged")
    assert merged.config.tie_word_embeddings == tied
    assert merged(torch.tensor([prompt + reply[:-1]])).logits[0, -1].softmax(0)[reply[-1]] > 0.9
    assert merged.generate(torch.tensor([prompt]), max_new_tokens=30)[0].tolist() == prompt + reply


def scored_with_chatml(folder, **options):
    (folder / "tasks.jsonl").write_text(
        "\n".join(json.dumps({"prompt": f"{n} + 1?", "answer": n + 1}) for n in range(5))
    )
    recipe = json.loads((path := recipe_on_a_base(folder, **options)).read_text())
    recipe["model"] |= {"chat_template": "chatml", "max_length": 1024}
    recipe |= {"env": {"name": "prompts", "tasks": "tasks.jsonl"}, "agent": {"max_reply_tokens": 4}, "eval": {}}
    path.write_text(json.dumps(recipe))
    return path


@pytest.mark.slow
def test_one_that_learned_tools_from_its_data_can_be_exported_and_scored_again(tmp_path):
    recipe, run = scored_with_chatml(tmp_path, tags=["<tool_call>", "</tool_call>"]), tmp_path / "run"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "tie", "arguments": {"knot": "bowline"}}}]}
    messages = [TALK[0], call, {"role": "tool", "content": "Tied."}, TALK[1]]
    (tmp_path / "data.jsonl").write_text(
        json.dumps({"messages": messages, "tools": [string_tool("tie", "It.", "knot")]})
    )
    summary = localrl.run(recipe, ["sft.epochs=3", "export.to=merged"], out=run)
    assert summary["export"]["builds"][0]["ok"]
    assert localrl.evaluate(run)["sft"]["tokens"] == summary["eval"]["sft"]["tokens"]


@pytest.mark.slow
def test_the_template_is_for_its_own_model_and_a_score_for_its_own_template(tmp_path, capsys):
    recipe, tokenizer = scored_with_chatml(tmp_path), small_tokenizer(["Name a knot."])
    tokenizer.chat_template = f"A long opening of its own. {CHATML}"
    random_model("llama", tokenizer, tmp_path / "instruct")

    def tokens(model, *overrides):
        return localrl.evaluate(tmp_path / model, overrides, recipe=recipe)["base"]["tokens"]

    assert tokens("instruct") == tokens("instruct", "model.chat_template=null")
    assert tokens("instruct") > tokens("instruct", "model.chat_template=chatml")
    for overrides, is_reused in [([], False), ([], True), (["model.chat_template=plain"], False)]:
        localrl.evaluate(tmp_path / "base", overrides, recipe=recipe, out=tmp_path / "out")
        assert ("read from" in capsys.readouterr().err) == is_reused


@pytest.mark.parametrize(("architecture", "tied"), [("llama", False), ("llama", True), ("gemma3_text", True)])
@torch.no_grad()
def test_trained_rows_give_pefts_numbers_and_follow_the_adapter(tmp_path, architecture, tied):
    random_model(architecture, small_tokenizer(["a"]), tmp_path / "base", tie_word_embeddings=tied)
    settings = ModelSettings(name=str(tmp_path / "base"), precision="float32", quantization="none")
    policy, ids = Policy(settings, trained_tokens=[2, 1]), torch.arange(9)[None]
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    untrained = base(ids).logits
    perturb(policy, size=0.1)
    policy.save(tmp_path / "adapter")
    trained, twin = PeftModel.from_pretrained(base, tmp_path / "adapter")(ids).logits, frozen(policy)
    continued = Policy(settings.model_copy(update={"adapter": str(tmp_path / "adapter")}))
    assert all(relative_error(one.logits(one.hidden(ids)), trained) < 1e-5 for one in (policy, continued))
    with policy.switched(None):
        assert relative_error(policy.logits(policy.hidden(ids)), untrained) < 1e-5
    perturb(policy, seed=1, size=0.1)
    assert relative_error(twin.logits(twin.hidden(ids)), trained) < 1e-5
    with policy.using(policy.weights_in(tmp_path / "adapter")):
        assert relative_error(policy.logits(policy.hidden(ids)), trained) < 1e-5


def test_a_template_in_a_file_is_read_as_windows_saves_it(tmp_path):
    recipe = recipe_on_a_base(tmp_path)
    (tmp_path / "mine.jinja").write_bytes(CHATML.replace("\n", "\r\n").encode("utf-8-sig"))
    prompts = []
    for name in ("chatml", tmp_path / "mine.jinja"):
        with Runtime(load_recipe(recipe, [f"model.chat_template={name}"])) as runtime:
            prompts.append(runtime.chat.prompt(TALK[:1]))
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.chat_template=chatlm"], "Did you mean 'chatml'"),
        (["model.chat_template=missing.jinja"], "no file"),
        (["model.chat_template=llama3_1"], "no special token"),
        (["model.chat_template=chatml", "model.backend=vllm"], "vLLM cannot load"),
    ],
)
def test_a_template_that_cannot_work_is_refused(tmp_path, overrides, cause):
    with pytest.raises(InputError, match=cause):
        localrl.run(recipe_on_a_base(tmp_path), overrides, out=tmp_path / "run")
