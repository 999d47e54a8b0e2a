"""For each family, a tiny model of the real architecture with an adapter that plain PEFT taught a few replies."""

import json

import torch
import transformers
from peft import LoraConfig, get_peft_model

import localrl
from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message, string_tool
from localrl.records import Action
from tests.support.models import SMOL, family_tokenizer, random_model

FAMILIES = ("chatml", "qwen3", "qwen3.5", "llama3.1")
TOOL = string_tool("look", "Look at a place.", "place")
QUESTION = {"role": "user", "content": "Where is the mug?"}
CALL = assistant_message("", [Action("look", {"place": "shelf"})])
ANSWER = [{"role": "tool", "content": "A mug."}, assistant_message("On the shelf.")]
GREETING = [{"role": "user", "content": "Hello."}, assistant_message("Good day.")]
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}


def family_chat(family, thinking=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL) if family == "chatml" else family_tokenizer(family)
    return ChatFormat(tokenizer, thinking, tools=True)


def build_family(family, folder):
    chat = family_chat(family)
    _save_base(family, chat.tokenizer, folder / "base")
    rows = [{"messages": [QUESTION, CALL, *ANSWER], "tools": [TOOL]}, {"messages": GREETING}]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype="float32")
    model = get_peft_model(base, LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    lessons = [
        ([QUESTION], CALL, [TOOL]),
        ([QUESTION, CALL, ANSWER[0]], ANSWER[1], [TOOL]),
        (GREETING[:1], GREETING[1]),
    ]
    _memorize(model, [chat.target(*lesson) for lesson in lessons])
    model.save_pretrained(folder / "adapter")
    chat.tokenizer.save_pretrained(folder / "adapter")
    localrl.export_model(folder / "adapter", [*overrides(folder), "export.to=merged,f16,fp8,ollama"], folder / "export")


def overrides(folder):
    return [
        f"sft.data={folder / 'data.jsonl'}",
        "model.max_length=2048",
        "model.quantization=none",
        "agent.thinking=false",
    ]


def _save_base(family, tokenizer, folder):
    architecture, changes = {
        "chatml": ("llama", {"tie_word_embeddings": True}),
        "qwen3": ("qwen3", {}),
        "qwen3.5": ("qwen3_5_text", {"mtp_num_hidden_layers": 1, "full_attention_interval": 2}),
        "llama3.1": ("llama", {"rope_parameters": _LLAMA_3_ROPE, "bos_token_id": tokenizer.bos_token_id}),
    }[family]
    model = random_model(architecture, tokenizer, **changes)
    model.model.norm.weight.data.fill_(4)  # So that a model this narrow can be sure of a token.
    if family == "qwen3.5":  # As it is published: the text model inside one that also sees.
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Qwen3_5Config(text_config=model.config.to_dict(), vision_config=vision)
        text, model = model, transformers.Qwen3_5ForConditionalGeneration(config)
        model.model.language_model, model.lm_head = text.model, text.lm_head
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=20, top_p=0.8, repetition_penalty=1.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.enable_grad()
def _memorize(model, examples):
    """Turns hidden states toward the replies' rows of the head, which is far quicker than a softmax over it."""
    decoder, head = model.get_base_model().model, model.get_output_embeddings().weight
    steps = 120
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-2, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        for prompt, reply in examples:
            hidden = decoder(torch.tensor([prompt + reply[:-1]])).last_hidden_state[0, len(prompt) - 1 :]
            (1 - torch.cosine_similarity(hidden, head[reply])).square().sum().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
