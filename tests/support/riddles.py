"""One-turn tasks whose answer is always yes, and a tiny model that is taught some habits for them."""

import json

import torch

from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message
from localrl.models.packing import segments
from localrl.records import Episode, Task, Tokens
from localrl.train.sft import collate
from tests.support.models import random_model, small_tokenizer

NUMBERS = range(10)


def question(number):
    return Episode(Task("", ""), 1, opening=f"Is {number} a number?")


def write_recipe(folder, lessons, **sections):
    """Each lesson is a prompt and a reply, and the model gives each reply as often as the lessons do."""
    tokenizer = small_tokenizer(
        [f"{m['role']}\n{m['content']} assistant\n{reply}" for ms, reply in lessons for m in ms]
    )
    chat, model = ChatFormat(tokenizer), random_model("llama", tokenizer, initializer_range=0.05)
    rows = [segments([Tokens(0, *chat.target(messages, assistant_message(reply)))])[0] for messages, reply in lessons]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, 200)
    for _ in range(200):
        model(**collate([rows[i] for i in torch.randint(len(rows), (16,))], share=False)).loss.backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    tasks = [{"prompt": question(number).opening, "answer": "yes"} for number in NUMBERS]
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    recipe = {
        "model": {"name": "./model", "precision": "float32", "quantization": "none", "max_length": 256},
        "env": {"name": "prompts", "tasks": "tasks.jsonl", "held_out": 0.4, "answer_form": ""},
        "agent": {"max_reply_tokens": 4},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe | sections))
