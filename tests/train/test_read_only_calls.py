"""Hindsight and imitation, for a read-only tool of the user's own agent."""

import math

import pytest

from localrl.chat.format import ChatFormat
from localrl.models.logprobs import NO_BAN
from localrl.recipe.grpo import GrpoSettings
from localrl.records import Tokens
from localrl.rewards.combined import Rewards
from localrl.train.grpo.counterfactual import Counterfactual
from localrl.train.grpo.hindsight import Hindsight
from localrl.train.grpo.imitation import Imitation
from tests.support.agents import agent_runtime, calls, function, play_all
from tests.support.models import random_model, small_tokenizer, tuned_policy
from tests.support.playing import Script

pytestmark = pytest.mark.slow

AGENT = function(
    "messages = [{'role': 'user', 'content': 'Is it so?'}]",
    "tools = [SEARCH, {'function': {'name': 'write'}}]",
    "while (reply := post(base_url, api_key, {'messages': messages, 'tools': tools})).get('tool_calls'):",
    "    messages += [reply, *({'role': 'tool', 'content': 'FOUND'} for _ in reply['tool_calls'])]",
    "if task['n']: ask(base_url, api_key, 'Sum it up.')",
    "return 1",
)


def test_a_read_only_call_is_measured_and_a_win_is_learned_without_it(tmp_path):
    script = Script(calls(("write", {})), calls(("search", {}), ("search", {})), "Yes.", "It is.")
    with agent_runtime(tmp_path, AGENT, [{"n": 0}, {"n": 1}], read_only=["search"]) as runtime:
        win, branched = play_all(runtime, script)
    assert [turn.read_only for turn in win.turns] == [False, True, False]
    assert not any(turn.read_only for turn in branched.turns)

    chat = ChatFormat(small_tokenizer(["You can call these tools"]), tools=True)
    random_model("llama", chat.tokenizer, tmp_path / "model")
    for turn, (messages, tools) in zip(win.turns, win.requests(), strict=True):
        turn.tokens = Tokens(0, *chat.target(messages, turn.message, tools))
    rewards = Rewards(GrpoSettings(rewards={"success": {}, "tool_cost": {"price": 0.5}}))
    rewards.score([[win]], 1)
    assert rewards.prices(win) == {1: 1.0}

    counterfactual = Counterfactual(chat, runtime.engine.spec, 2048)
    assert counterfactual.bans(win.turns[2])[0, 0] == win.turns[1].tokens.reply[0] != NO_BAN
    Hindsight(tuned_policy(tmp_path / "model"), counterfactual).review([(win, rewards.prices(win))])
    assert win.turns[1].needless and math.isfinite(win.turns[1].value)
    ((*_, sample),) = Imitation(counterfactual, rewards, 1.0).examples([[win]], 1, 0)
    learned = chat.decode(sample.segment.ids.tolist())
    assert learned.count("FOUND") == 1 and learned.endswith("Yes.<|im_end|>")
    assert '"name": "search", "arguments"' not in learned and '"name": "write", "arguments"' in learned
