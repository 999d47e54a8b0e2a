import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localrl import InputError, RunError
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import load_recipe
from localrl.rewards.combined import Rewards, protected
from localrl.train.grpo.advantages import centred, turn_advantages
from tests.support.playing import episode


def scored(group, progress=0.0, **settings):
    Rewards(GrpoSettings(steps=3, **settings)).score([group], step=1 + 2 * progress)
    return [member.reward for member in group]


@pytest.mark.parametrize(
    ("can_win", "is_cost", "expected"),
    [(False, None, [1, 2]), (False, True, [1, 1]), (True, None, [1, 2]), (True, True, [1, 1])],
)
def test_a_reward_that_grades_is_not_levelled_as_a_cost(tmp_path, can_win, is_cost, expected):
    (file := tmp_path / "quality.py").write_text("def quality(episodes): return [len(e.turns) for e in episodes]")
    settings = GrpoSettings(rewards={"quality": {"file": str(file), "is_cost": is_cost}})
    env = SimpleNamespace(has_verdict=can_win, has_world=False, tasks=lambda split: [])
    Rewards(settings, env).score([group := [episode("go a"), episode("go a", "go b")]], step=1)
    assert [member.reward for member in group] == expected


def test_the_simple_published_reward():
    group = [episode("recall a", "track", "go a", won=True), episode("recall a", "go a")]
    rewards = {"success": {}, "harness_cost": {"price": 0.05, "on_losses": True}}
    assert scored(group, rewards=rewards, protect_wins=False) == pytest.approx([0.9, -0.05])


@pytest.mark.parametrize(("progress", "fade"), [(0, 1), (0.5, 0.5), (1, 0)])
def test_the_full_published_reward(progress, fade):
    won = episode("recall a", "go a", "go a", "!take b", "take a", won=True, max_steps=20)
    lost = episode(*["go a"] * 20, max_steps=20)
    rewards = {"success": {"weight": 10}, "step_efficiency": {}, "diversity": {}, "repeats": {}, "invalid_actions": {}}
    expected = [10 + 15 / 20 + fade * 3 / 5 - 0.1 - 0.1, fade / 20 - 0.1 * 10]
    assert scored([won, lost], progress, rewards=rewards, protect_wins=False) == pytest.approx(expected)
    assert list(won.rewards) == ["success", "step_efficiency", "diversity", "repeats", "invalid_actions"]


def test_only_useless_calls_are_charged_as_useless():
    played = episode("recall a", "recall a", "track", won=True)
    played.turns[1].useless = True
    assert scored([played], rewards={"useless_calls": {"price": 0.3}}) == [-0.3]


@pytest.mark.parametrize("name", ["alfworld-135m", "qwen3-8b-alfworld", "qwen3-8b-terminal"])
def test_in_the_bundled_recipes_a_lost_model_gains_nothing_by_repeating_a_call(name):
    stalls, stuck = episode(*["recall a"] * 10), episode("!go a", "!go b", "!go c")
    tries = episode(*["go a", "go b", "go c", "go d", "!take a"] * 2)
    for turn in stalls.turns[1:]:
        turn.useless = True
    Rewards(load_recipe(name).grpo).score([[stalls, stuck, tries]], step=1)
    assert stalls.reward == pytest.approx(stuck.reward)
    assert stalls.reward < tries.reward


def test_the_budgets_price_settles_where_the_policy_meets_it():
    rewards = Rewards(GrpoSettings(rewards={"call_budget": {"calls": 2}}))
    price = 0
    for _ in range(80):  # A policy that makes one call fewer for each 0.05 of price.
        calls = max(6 - price / 0.05, 0)
        group = [episode(*["track"] * math.floor(calls + n / 10), won=True) for n in range(10)]
        rewards.score([group], 1)
        price = rewards.state["call_budget"]["price"]
    assert price == pytest.approx(0.2, abs=0.006)
    for _ in range(20):
        rewards.score([[episode("go a", won=True)]], 1)
    assert rewards.state["call_budget"]["price"] == 0


@given(st.lists(st.tuples(st.floats(-20, 20), st.booleans(), st.booleans()), min_size=1, max_size=8))
def test_whatever_the_terms_wins_outrank_losses_and_quitting_never_outranks_trying(group):
    rewards, won, whole = zip(*group, strict=True)
    after = list(zip(protected(rewards, won, whole, [0] * len(won)), won, whole, strict=True))
    wins = [reward for reward, win, _ in after if win]
    losses = [reward for reward, win, _ in after if not win]
    assert wins == [reward for reward, win, _ in group if win]
    assert all(win > loss for win in wins for loss in losses)
    assert all(reward == min(losses) for reward, win, tried in after if not win and not tried)


def test_by_default_a_costly_win_beats_a_free_loss_and_asking_never_hurts_a_loss():
    win, loss = scored([episode(*["track"] * 30, "go a", won=True, max_steps=40), episode("!quit")])
    assert win > loss
    asked, silent, gave_up = scored([episode(*["recall a"] * 10), episode(*["go a"] * 10), episode("!quit")])
    assert asked == silent == gave_up


def test_doubling_the_price_doubles_the_advantages_unless_they_are_scaled():
    def advantage(price, scale):
        group = [episode(*["track"] * calls, "go a", won=True) for calls in (0, 2)]
        settings = {"rewards": {"success": {}, "harness_cost": {"price": price}}, "scale_advantages": scale}
        scored(group, **settings)
        return turn_advantages(group, GrpoSettings(**settings))[0][0]

    assert not GrpoSettings().scale_advantages
    assert [advantage(0.05, False), advantage(0.1, False)] == pytest.approx([0.05, 0.1])
    assert advantage(0.1, True) == pytest.approx(advantage(0.05, True), rel=0.01)


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=9), st.floats(-100, 100))
def test_advantages_sum_to_zero_and_ignore_a_shift(rewards, shift):
    assert sum(centred(rewards)) == pytest.approx(0, abs=1e-8)
    assert centred([reward + shift for reward in rewards]) == pytest.approx(centred(rewards), abs=1e-8)


def test_rounding_error_is_not_signal():
    assert centred([0.1 + 0.2, 0.3, 0.3], scale=True) == [0, 0, 0]


def test_step_credit_compares_turns_from_the_same_state():
    direct = episode(("go a", "A"), ("take x", "done"), won=True)
    detour = episode(("go b", "B"), ("go a", "A"), ("take x", "done"), won=True)
    scored([direct, detour], rewards=["success"])
    # From the opening, returns are 0.5 and 0.25. From A, both are 1. Only one turn starts from B.
    assert turn_advantages([direct, detour], GrpoSettings(step_credit=2, discount=0.5)) == [[0.25, 0], [-0.25, 0, 0]]


def test_step_credit_does_not_pay_for_quitting():
    group = [episode("go a", "!x"), episode("go b", *["go c"] * 9)]
    scored(group, rewards=["diversity"])
    quit_early, tried = turn_advantages(group, GrpoSettings(step_credit=1))
    assert quit_early[0] <= tried[0]


def test_partial_credit_survives_an_early_end_and_its_costs_do_not():
    half, nothing = episode("go a", "!x", "!x"), episode("go a")
    half.grade = 0.5
    assert scored([half, nothing], rewards=["success", "invalid_actions"]) == pytest.approx([0.3, -0.2])


def own(tmp_path, source, **settings):
    (tmp_path / "mine.py").write_text(source)
    return {"mine": {"file": str(tmp_path / "mine.py"), **settings}}


def test_a_users_own_reward_takes_settings_and_a_weight(tmp_path):
    source = (
        "def mine(episodes: 'list[NotImported]', each: 'int' = 1):\n    return [each * len(e.turns) for e in episodes]"
    )
    assert scored([episode("a", "b", won=True)], rewards=own(tmp_path, source, each=3, weight=0.5)) == [3]


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("def mine(episodes): return 1 / 0", RunError, "'mine' raised ZeroDivisionError"),
        ("def mine(episodes): return [float('nan')]", RunError, "'mine' returned nan"),
        ("def mine(episodes): return []", RunError, "0 values for 1 episodes"),
        ("def mine(completions, **kwargs): return [1 / 0]", RunError, "'mine' raised ZeroDivisionError"),
        ("def mine(completions, **kwargs): return [float('nan')]", RunError, "'mine' returned nan"),
        ("def mine(completions, **kwargs): return [1, 2]", RunError, "2 values for 1 episodes"),
        ("def mine(completions, **kwargs): return 1.0", RunError, "'mine' must return a list"),
        ("def mine(text): return []", InputError, "'episodes' or 'completions'"),
        ("def other(episodes): return []", InputError, "no function named 'mine'"),
        ("def mine(:", InputError, "SyntaxError"),
    ],
)
def test_a_broken_reward_is_named(tmp_path, source, error, cause):
    with pytest.raises(error, match=cause):
        scored([episode("a")], rewards=own(tmp_path, source))
