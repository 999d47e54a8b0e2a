"""Our environments and rewards in TRL's own trainer."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from localrl.chat.format import ChatFormat
from localrl.rewards.combined import Rewards
from localrl.rollout.agents.model import ModelAgent
from localrl.sampling.protocol import Sample
from localrl.train.grpo.advantages import turn_advantages
from tests.support.models import family_tokenizer, random_model
from tests.support.own import runtimes
from tests.support.playing import play_one

EXAMPLE = Path(__file__).parents[2] / "docs/examples/with_trl.py"


@pytest.mark.slow
def test_the_example_plays_our_episodes_and_trains_on_our_rewards(tmp_path, monkeypatch):
    tokenizer = family_tokenizer("qwen3")
    random_model("qwen3", tokenizer, tmp_path / "model", hidden_size=16, max_position_embeddings=4096)
    settings = {"use_cpu": True, "bf16": False, "max_steps": 1, "report_to": "none", "logging_steps": 1}
    settings |= {"num_generations": 4, "per_device_train_batch_size": 4, "output_dir": str(tmp_path / "out")}
    trainer = runpy.run_path(str(EXAMPLE))["make_trainer"](str(tmp_path / "model"), "own-tools", **settings)

    def scripted(prompt_ids, *rest, **options):
        """A random model calls nothing, so four policies stand in for sampling: right, wasteful, wrong, cheating."""
        replies = []
        for ids in prompt_ids:
            text = tokenizer.decode(ids)
            order = int(text.partition("for order ")[2].partition(".")[0])
            if "<tool_response>" not in text.rpartition("</tools>")[2]:
                first = [("look_up", {"order": order})]
                calls = [first, [*first, ("recall", {})], [("refund", {"amount": 1})], [("get_reward", {})]]
                calls = calls[len(replies)]
            elif "Closed." in text or "not found" in text:
                calls = []
            else:
                calls = [("refund", {"amount": int(text.partition("Paid: ")[2].split()[0])})]
            blocks = [f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls]
            replies.append(tokenizer.encode(("\n".join(blocks) or "Done.") + "<|im_end|>"))
        return replies, None

    monkeypatch.setattr(trainer, "_generate_single_turn", scripted)
    trainer.train()
    assert [environment._episode.ending for environment in trainer.environments] == ["won", "won", "lost", "flagged"]
    assert list(trainer._logs["advantages"]) == pytest.approx([0.35, 0.3, -0.65, 0])
    assert any(torch.any(weight) for name, weight in trainer.model.named_parameters() if "lora_B" in name)


REWARD = """
from trl.rewards import think_format_reward

def mine(prompts, completions, answer, log_metric, **kwargs):
    with open(__file__ + ".log", "a") as log:
        print(repr((prompts, completions, answer)), file=log)
    formats = think_format_reward([[{"content": c}] if isinstance(c, str) else c for c in completions])
    return [None if "pass" in str(completion) else value for completion, value in zip(completions, formats)]
"""
REPLIES = [
    "<think>\nOne and one.\n</think>\n\n2<|im_end|>",
    "2<|im_end|>",
    "<think>\nOne and",
    "<think></think> 2<|im_end|>",
    "I pass.<|im_end|>",
]


@pytest.fixture
def runtime_of(tmp_path):
    yield from runtimes(tmp_path)


@pytest.mark.slow
def test_a_reward_is_shown_what_trl_shows_it_and_gives_the_same_advantages(runtime_of, tmp_path, monkeypatch):
    tokenizer, count = family_tokenizer("qwen3"), len(REPLIES)
    model, ids = random_model("qwen3", tokenizer, hidden_size=16), list(map(tokenizer.encode, REPLIES))
    (file := tmp_path / "mine.py").write_text(REWARD)
    settings = {"use_cpu": True, "bf16": False, "max_steps": 1, "report_to": "none", "save_strategy": "no"}
    settings |= {"num_generations": count, "per_device_train_batch_size": count, "scale_rewards": "none"}
    chat = ChatFormat(tokenizer, thinking=True)
    for prompt in ([{"role": "user", "content": "1 + 1?"}], "1 + 1?"):
        rows, config = [{"prompt": prompt, "answer": "2"}], GRPOConfig(str(tmp_path / "out"), **settings)
        mine = runpy.run_path(str(file))["mine"]
        trainer = GRPOTrainer(model, mine, config, Dataset.from_list(rows), processing_class=tokenizer)
        monkeypatch.setattr(trainer, "_generate_single_turn", lambda *arguments, **options: (ids, None))
        trainer.train()

        overrides = f"grpo.rewards={{mine: {{file: {file}}}}}", "grpo.protect_wins=false"
        runtime, group = runtime_of("", {"name": "prompts"}, *overrides, rows=rows), []
        for reply in ids:
            sampler = SimpleNamespace(continuous=False, advance=lambda *_, reply=reply: [Sample(reply, [])])
            group.append(
                play_one(
                    runtime.engine, ModelAgent(sampler, chat, runtime.recipe.agent, runtime.recipe.model.max_length, 1)
                )
            )
        (counted,) = Rewards(runtime.recipe.grpo).score([group], 1)
        theirs, ours = (tmp_path / "mine.py.log").read_text().splitlines()[-2:]
        assert ours == theirs
        assert [episode.reward for episode in counted] == [1, 0, 0, 1]
        advantages = [turns[0] for turns in turn_advantages(counted, runtime.recipe.grpo)]
        assert [*advantages, 0] == pytest.approx(list(trainer._logs["advantages"]))
