"""The value of a call in hindsight, and learning a win without its needless calls."""

import math
from contextlib import closing
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from localrl import RunError
from localrl.chat.format import ChatFormat
from localrl.harness.context import context
from localrl.harness.experience import Experience
from localrl.models.logprobs import NO_BAN
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import load_recipe
from localrl.records import Action, Task, Tokens
from localrl.rewards.combined import Rewards
from localrl.rollout.agents.expert import ExpertAgent
from localrl.runtime.loading import Runtime
from localrl.train.grpo.advantages import turn_advantages
from localrl.train.grpo.counterfactual import Counterfactual, pruned
from localrl.train.grpo.hindsight import Hindsight, review_calls, worth
from localrl.train.grpo.imitation import REPLAY_STEPS, Imitation
from localrl.train.grpo.update import Updater
from tests.support.models import family_tokenizer, gradient, relative_error, tuned_policy
from tests.support.playing import Script, episode, household_engine, play_one, told_tasks

CALLS = ("commit find mug", "commit wash mug", "recall mug", "track mug")


def reviewed(played, logprob, price=0.1):
    """The calls that are cut, for a model that gives an action `logprob(its turn, the calls that it can see)`."""
    calls = {number for number, turn in enumerate(played.turns) if turn.harness}
    review = review_calls(played, dict.fromkeys(sorted(calls), price))
    queries = next(review)
    with pytest.raises(StopIteration):
        while True:
            queries = review.send([{turn: logprob(turn, calls - cut) for turn in turns} for cut, turns in queries])
    return {number for number in calls if played.turns[number].needless}


def test_of_two_calls_that_say_the_same_one_stays():
    played = episode("recall a", "track a", "commit a", "go a", "take a", won=True)
    assert reviewed(played, lambda turn, seen: -5.0 if turn == 3 and not seen & {0, 1} else 0.0) == {1, 2}
    assert played.turns[0].value == 5


def test_two_calls_that_only_help_together_both_stay():
    played = episode("recall a", "recall b", "go a", won=True)
    assert reviewed(played, lambda turn, seen: 0.0 if seen == {0, 1} else -5.0) == set()


def test_calls_that_only_help_together_stay_even_if_each_has_a_twin():
    played = episode("recall a", "recall a", "recall b", "recall b", "go a", won=True)
    assert reviewed(played, lambda turn, seen: -5.0 * (turn == 4 and not (seen & {0, 1} and seen & {2, 3}))) == set()


def test_a_call_whose_answer_another_call_asks_about_stays():
    played = episode("recall key", "track", "recall bob", "go a", won=True)
    needs = {2: 0, 3: 2}
    assert reviewed(played, lambda turn, seen: -5.0 * (turn in needs and needs[turn] not in seen)) == {1}


def test_an_answer_that_is_used_long_after_it_was_given_stays():
    played = episode("recall a", "track", *["go a"] * 6, "take a", won=True)
    assert reviewed(played, lambda turn, seen: -5.0 if turn == 8 and 0 not in seen else 0.0) == {1}


@given(st.lists(st.floats(-1, 8), min_size=1, max_size=5), st.floats(0.001, 1.5), st.floats(0.001, 1.5))
def test_a_call_is_cut_when_it_is_worth_less_than_its_price_so_a_higher_price_cuts_more(values, one, other):
    def cut_at(price):
        played = episode(*["recall a"] * len(values), "go a", won=True)
        return reviewed(
            played, lambda turn, seen: sum(values[c] for c in seen) * (turn == len(values)), round(price, 3)
        )

    values = [round(value, 1) for value in values]
    assert cut_at(one) == {call for call, value in enumerate(values) if worth(value) < round(one, 3)}
    assert cut_at(min(one, other)) <= cut_at(max(one, other))


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.sampled_from([*CALLS, "go desk", "go bed", "take egg"]), st.booleans()), max_size=9),
    st.sampled_from([{}, {"window": 2}, {"nudge_after": 2}, {"mode": "always_on"}]),
)
def test_a_pruned_episode_reads_as_one_that_was_played_without_those_calls(steps, harness):
    engine = household_engine(agent={"max_invalid": 99}, harness=harness, max_steps=20)
    whole = play_one(engine, Script(*(line for line, _ in steps)))
    cut = {number for number, (_, chosen) in enumerate(steps) if chosen and whole.turns[number].harness}
    again = play_one(engine, script := Script(*(line for number, (line, _) in enumerate(steps) if number not in cut)))
    shorter = pruned(whole, cut, engine.spec.harness)
    prompts = [context(shorter, n, turn.shown, engine.spec.harness) for n, turn in enumerate(shorter.turns)]
    assert prompts == [request.messages for request in script.requests[: len(again.turns)]]


def with_tokens(played, chat, spec):
    before = []
    for number, turn in enumerate(played.turns):
        messages = context(played, number, turn.shown, spec.harness)
        prompt, reply = chat.target(messages, turn.message, spec.actions.tools)
        turn.tokens, before = Tokens.after(before, prompt, reply), prompt + reply
        turn.tokens.logprobs = [0.0] * len(reply)
    return played


@pytest.fixture(scope="module")
def runtime(tiny_recipe):
    with closing(Runtime(load_recipe(tiny_recipe))) as opened:
        yield opened


@pytest.fixture
def wins(runtime):
    """The teacher's, on every task, once experience knows the house."""
    engine, experience = runtime.engine, Experience()
    jobs = [(task, seed) for seed, task in enumerate(engine.spec.env.tasks("train"))]
    for _ in range(2):
        played = engine.play(jobs, ExpertAgent(engine.spec), experience)
        experience = engine.learn(experience, played)
    return [with_tokens(one, runtime.chat, engine.spec) for one in played if one.won]


def priced(wins, runtime, price, **rewards):
    rewards = Rewards(GrpoSettings(rewards={"success": {}, "harness_cost": {"price": price}} | rewards))
    rewards.score([wins], 1)
    counterfactual = Counterfactual(runtime.chat, runtime.engine.spec, 512)
    Hindsight(runtime.policy, counterfactual).review((one, rewards.prices(one)) for one in wins)
    return rewards, counterfactual


@pytest.mark.slow
def test_a_real_model_needs_the_recalls_that_the_tasks_need_and_few_other_calls(runtime, wins):
    needs = [one.task.needed_calls for one in wins]
    for one in wins:
        one.task = Task(one.task.id, one.task.kind)  # They are for scoring only.
    priced(wins, runtime, 0.25)
    calls = [
        (t, t.action.name == "recall" and n) for e, n in zip(wins, needs, strict=True) for t in e.turns if t.harness
    ]
    cut = {kind: np.mean([turn.needless for turn, needed in calls if bool(needed) == kind]) for kind in (True, False)}
    assert cut[False] - cut[True] > 0.25


@pytest.mark.slow
def test_a_price_of_0_cuts_nothing_and_one_above_the_win_cuts_all(runtime, wins):
    def cut(price, **rewards):
        priced(copies := deepcopy(wins[:8]), runtime, price, **rewards)
        return [turn.needless for one in copies for turn in one.turns if turn.harness]

    assert not any(cut(0))
    assert all(cut(1.5))
    assert cut(2.5, success={"weight": 10}) == cut(0.25) != cut(1.5)


@pytest.mark.parametrize(("style", "share"), [("text", True), ("text", False), ("tools", True)])
def test_a_value_is_the_drop_in_log_probability_with_calls_banned(random_models, style, share):
    from transformers import AutoTokenizer

    policy = tuned_policy(random_models["llama"], share, token_budget=64)
    chat = ChatFormat(AutoTokenizer.from_pretrained(random_models["llama"]), tools=style == "tools")
    engine = household_engine(agent={"actions": style})
    played = with_tokens(play_one(engine, ExpertAgent(engine.spec), told_tasks(engine)[0]), chat, engine.spec)
    counterfactual, (call, *_) = (
        Counterfactual(chat, engine.spec, 8192),
        [n for n, t in enumerate(played.turns) if t.harness],
    )

    def plainly(cut):
        shorter, total = pruned(played, cut, engine.spec.harness), 0.0
        for number in [n for n, turn in enumerate(played.turns) if n > call and not turn.harness][:3]:
            turn = played.turns[number]
            prompt = chat.prompt(
                context(shorter, number - len(cut), {}, engine.spec.harness), engine.spec.actions.tools
            )
            with torch.no_grad():
                logits = policy.model(torch.tensor([prompt + turn.tokens.reply[:-1]])).logits[0, len(prompt) - 1 :]
            for row, banned in zip(logits, counterfactual.bans(turn), strict=True):
                row[banned[banned != NO_BAN]] = -math.inf
            total += logits.log_softmax(dim=-1)[range(len(logits)), turn.tokens.reply].sum().item()
        return total

    Hindsight(policy, counterfactual).review([(played, {call: 2.0})])
    assert played.turns[call].value == pytest.approx(plainly(set()) - plainly({call}), abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "style", "thinking", "before"),
    [
        ("qwen3", "text", False, ""),
        ("qwen3", "text", True, "</think>\n\n"),
        ("qwen3", "tools", True, '{"name": "'),
        ("qwen3.5", "tools", False, "<function"),
        ("llama3.1", "tools", False, '{"name": "'),
    ],
)
def test_calls_are_banned_where_a_reply_names_its_action(family, style, thinking, before):
    chat, spec = ChatFormat(family_tokenizer(family), thinking), household_engine(agent={"actions": style}).spec
    played = episode("go desk")
    (turn,) = played.turns
    turn.message = spec.actions.write(Action.command("go desk")) | ({"reasoning_content": "Go."} if thinking else {})
    banned = Counterfactual(chat, spec, 8192).bans(with_tokens(played, chat, spec).turns[0])
    for name, column in zip(spec.harness_actions, banned.T, strict=True):
        (place,) = np.flatnonzero(column != NO_BAN)
        assert chat.decode(turn.tokens.reply[:place]).rstrip("=").endswith(before)
        assert name.startswith(chat.decode([column[place]]).lstrip("="))


@pytest.mark.slow
def test_calls_are_banned_after_a_label_and_not_at_all_where_the_template_cannot_follow():
    chat, spec = ChatFormat(family_tokenizer("qwen3")), household_engine().spec

    def before_the_ban(content):
        (turn,) = episode("go desk").turns
        turn.message["content"], turn.tokens = content, Tokens(0, [], chat.encode(content + chat.end_of_turn))
        places = np.flatnonzero((Counterfactual(chat, spec, 8192).bans(turn) != NO_BAN).any(axis=1))
        return [chat.decode(turn.tokens.reply[:place]) for place in places]

    assert before_the_ban("I will go desk.\nAction: Go desk") == ["I will go desk.\nAction:"]
    assert before_the_ban("Ok.\n</think>\n\nAction: go desk") == []


def test_a_cut_that_would_overflow_the_context_is_not_made(runtime):
    spec = household_engine(harness={"window": 1, "older": "drop"}).spec
    played = episode(("go a", "far too much " * 200), "track", "take a", won=True)
    Hindsight(runtime.policy, Counterfactual(runtime.chat, spec, 512)).review(
        [(with_tokens(played, runtime.chat, spec), {1: 0.9})]
    )
    assert not played.turns[1].needless


def test_a_needless_call_is_charged_on_its_own_turn_even_when_every_rollout_made_it():
    group = [episode("recall a", "track", "go a", won=True) for _ in range(2)] + [episode("recall a", "go a", won=True)]
    Rewards(settings := GrpoSettings(rewards={"success": {}, "harness_cost": {"price": 0.25}})).score([group], 1)
    for one in group[:2]:
        one.turns[1].needless = True
    assert [one.reward for one in group] == [0.5, 0.5, 0.75]
    assert turn_advantages(group, settings) == [[0, -0.25, 0], [0, -0.25, 0], [0, 0]]
    assert turn_advantages(group[:2], settings) == [[0, -0.25, 0]] * 2


@pytest.mark.parametrize(
    ("result", "problem"), [("[[0.0]]", "1 values for 2 turns"), ("[[0, float('nan')]]", "nan, which is not a finite")]
)
def test_a_reward_by_turn_needs_a_finite_number_for_each_turn(tmp_path, result, problem):
    (file := tmp_path / "mine.py").write_text(f"def mine(episodes): return {result}")
    with pytest.raises(RunError, match=problem):
        Rewards(GrpoSettings(rewards={"mine": {"file": str(file)}})).score([[episode("track", "go a")]], 1)


def test_a_win_is_imitated_without_its_needless_calls_and_adds_the_gradient_of_its_likelihood(runtime, wins):
    played = next(one for one in wins if one.harness_calls > 1 and not one.task.needed_calls)
    rewards, counterfactual = priced([played], runtime, 1.5)
    ((example,),) = imitated = Imitation(counterfactual, rewards, 0.5).examples([[played]], step=1, seed=0)
    ids, trained = example.segment.ids, example.segment.trained
    actions = [turn.message["content"] for turn in played.turns if not turn.harness]
    assert runtime.chat.decode(ids[trained]).split("<|im_end|>")[:-1] == actions
    assert runtime.chat.decode(ids).count("<|im_start|>assistant") == len(actions)

    Updater(runtime.policy, GrpoSettings()).accumulate([[played]], wins=imitated)
    ours = gradient(runtime.policy)
    logits = runtime.policy.model(torch.as_tensor(ids[None, :-1])).logits[0, trained - 1]
    loss = torch.nn.functional.cross_entropy(logits, torch.as_tensor(ids[trained]), reduction="sum")
    (0.5 * loss / sum(len(tokens.reply) for tokens in played.tokens())).backward()
    assert relative_error(ours, gradient(runtime.policy)) < 1e-3


def test_a_task_weighs_the_same_however_few_won_and_a_win_is_replayed_for_a_while(runtime, wins):
    def lost(played):
        return replace(deepcopy(played), ending="lost")

    hard, easy, mastered = [wins[0], *map(lost, [wins[0]] * 3)], [*[wins[1]] * 3, lost(wins[1])], [wins[2]] * 4
    rewards = Rewards(GrpoSettings(rewards=["success"]))
    imitation = Imitation(Counterfactual(runtime.chat, runtime.engine.spec, 512), rewards, 1.0)

    def weights(groups, step):
        return [sum(e.advantages[0] for e in group) for group in imitation.examples(rewards.score(groups, 1), step, 0)]

    assert weights([hard, easy, mastered], 1) == pytest.approx([4, 4, 0])
    assert weights([mastered] * 3, 1 + REPLAY_STEPS) == [4, 4, 0]
    assert weights([mastered] * 3, 2 + REPLAY_STEPS) == [0, 0, 0]
