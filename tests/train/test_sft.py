import json

import pytest
import torch

from localrl import InputError
from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message, calls_in
from localrl.data.conversations import from_episode
from localrl.data.corpus import Corpus
from localrl.data.examples import tokenize
from localrl.recipe.sft import SftSettings
from localrl.records import Action, Tokens
from localrl.rollout.requests import Completion
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_metrics
from localrl.train.sft import train_sft
from tests.support.chats import FAMILIES, chat_of
from tests.support.models import reference_logprobs, small_tokenizer, tuned_policy
from tests.support.playing import Script, household_engine, play_one

HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TURNS = [
    [([1, 2, 3], [4, 5]), ([1, 2, 3, 4, 5, 6, 7], [8])],
    [([1, 2, 3], [4, 9]), ([1, 2, 6, 6], [7, 7, 7])],
    [([1, 2, 3], [4, 5])],
]
EXAMPLES = [
    [Tokens(0, [1, 2, 3], [4, 5]), Tokens(5, [6, 7], [8])],
    [Tokens(0, [1, 2, 3], [4, 9]), Tokens(2, [6, 6], [7, 7, 7])],
    [Tokens(0, [1, 2, 3], [4, 5])],
]


def read_conversations(path):
    return list(Corpus(SftSettings(data=[str(path)])))


def jsonl(tmp_path, *rows, **options):
    path = tmp_path / "data.jsonl"
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows), **options)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "share"), [("llama", True), ("llama", False), ("qwen3_5_text", False)])
@pytest.mark.parametrize(("batch_size", "accumulation"), [(3, 1), (1, 3)])
def test_the_loss_is_the_mean_over_reply_tokens_alone(
    random_models, tmp_path, architecture, share, batch_size, accumulation
):
    policy = tuned_policy(random_models[architecture], share)
    expected = -torch.cat([reference_logprobs(policy, *turn) for turns in TURNS for turn in turns]).mean()
    settings = SftSettings(demonstrations=1, batch_size=batch_size, accumulation=accumulation)
    train_sft(policy, small_tokenizer(["a"]), EXAMPLES, settings, 0, RunFolder(tmp_path))
    (step,) = read_metrics(tmp_path / "metrics.jsonl")
    assert step["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("epochs", [1, 2])
def test_the_adapter_stays_float32_and_even_one_step_at_a_tiny_rate_moves_it(
    random_models, tmp_path, precision, epochs
):
    policy = tuned_policy(random_models["llama"], precision=precision)
    before = policy.weights()
    settings = SftSettings(demonstrations=1, learning_rate=1e-6, epochs=epochs)
    train_sft(policy, small_tokenizer(["a"]), EXAMPLES, settings, 0, RunFolder(tmp_path))
    for name, weight in policy.weights().items():
        assert weight.dtype == torch.float32
        assert (weight != before[name]).float().mean() > 0.95
        assert (weight - before[name]).abs().max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_tool_and_call_of_a_real_file_reaches_the_tokens(public_data, family):
    path, chat = public_data / "sft/openai_tool_calls_stock.jsonl", chat_of(family)
    rows = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    examples = tokenize(read_conversations(path), chat, 4096)
    for row, (turn,) in zip(rows, examples, strict=True):
        assert all(tool["function"]["description"] in chat.tokenizer.decode(turn.added) for tool in row["tools"])
        functions = [call["function"] for call in row["messages"][-1].get("tool_calls", [])]
        expected = [Action(function["name"], json.loads(function["arguments"])) for function in functions]
        assert calls_in(chat.parse(turn.reply, row["tools"])) == expected


def test_replies_of_weight_0_and_a_teachers_mistakes_are_context_only(tmp_path):
    (read,) = read_conversations(jsonl(tmp_path, {"messages": [HELLO[0], HELLO[1] | {"weight": 0}, *HELLO]}))
    assert read.exchanges == [([*HELLO, HELLO[0]], HELLO[1])]
    engine = household_engine()
    ((context, reply),) = from_episode(play_one(engine, Script("fly", "go desk")), engine.spec).exchanges
    assert (context[2]["content"], reply["content"]) == ("fly", "go desk")


@pytest.mark.parametrize("thinking", [False, True])
def test_a_teachers_reasoning_is_learned_only_if_the_agent_will_think(thinking):
    engine = household_engine(agent={"thinking": thinking})
    episode = play_one(engine, Script(Completion(assistant_message("go desk", reasoning="Hmm."))))
    ((_, reply),) = from_episode(episode, engine.spec).exchanges
    assert ("reasoning_content" in reply) == thinking


def test_what_does_not_fit_or_render_is_reported(tmp_path, capsys):
    long = [HELLO[0], HELLO[1] | {"reasoning_content": "Hmm."}, {"role": "user", "content": "x " * 99}, HELLO[1]]
    conversations, chat = read_conversations(jsonl(tmp_path, {"messages": long})), ChatFormat(small_tokenizer(["a"]))
    assert [len(example) for example in tokenize(conversations, chat, 64)] == [1]
    warnings = capsys.readouterr().err
    assert "1 are left out" in warnings
    assert "no place for reasoning" in warnings
    with pytest.raises(InputError, match="No reply"):
        tokenize(conversations, chat, 8)


@pytest.mark.slow
def test_reasoning_in_data_is_learned_even_with_thinking_off(tmp_path):
    path = jsonl(tmp_path, {"messages": [HELLO[0], HELLO[1] | {"reasoning_content": "Hmm."}]})
    ((turn,),) = tokenize(read_conversations(path), chat_of("qwen3"), 99)
    assert chat_of("qwen3").tokenizer.decode(turn.reply) == "<think>\nHmm.\n</think>\n\nHello<|im_end|>"
