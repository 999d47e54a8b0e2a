import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from localrl.recipe.loading import load_recipe
from localrl.records import Episode, Task
from localrl.runtime.loading import Runtime
from localrl.sampling import block_manager
from localrl.sampling.paged import KVPool
from localrl.sampling.plain import PlainSampler
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.pool_size import pool_tokens_now
from localrl.sampling.protocol import Decoding, Prompt, complete
from localrl.sampling.shared import SharedSampler
from tests.support.models import tuned_policy

DECODING = Decoding(1.0, 4, frozenset())


@pytest.fixture(scope="module")
def policy(random_models):
    return tuned_policy(random_models["llama"], quantization="none")


@pytest.fixture
def spans(monkeypatch):
    """Every span that is computed."""
    seen, compute = [], KVPool.compute
    monkeypatch.setattr(KVPool, "compute", lambda *given: seen.extend(given[-1]) or compute(*given))
    return seen


def with_pool(policy, tokens):
    policy.limits.cached_tokens = tokens
    return SharedSampler(policy)


def computed(spans):
    return sum(len(span.ids) for span in spans)


def play(sampler, episodes, turns, away=lambda: 0):
    """Each turn adds ten tokens, and an episode is `away` for some steps between turns. Returns all replies."""
    games = {number: Episode(Task("t", "t"), turns) for number in range(episodes)}
    prompts = {number: Prompt([1] * 8 + [number] * 10, number, game) for number, game in games.items()}
    replies, back = {number: [] for number in games}, dict.fromkeys(games, 0)
    for step in range(10_000):
        here = [number for number in prompts if back[number] <= step]
        for number, sample in zip(here, here and sampler.advance([prompts[n] for n in here], DECODING), strict=True):
            if sample:
                replies[number].append(sample.ids)
                ids = prompts.pop(number).ids + sample.ids + [number] * 10
                if len(replies[number]) < turns:
                    prompts[number], back[number] = Prompt(ids, len(ids) + number, games[number]), step + away()
                else:
                    games[number].ending = "lost"
        if not prompts:
            return replies
    raise AssertionError("The sampler is stuck.")


@pytest.mark.slow
def test_episodes_are_the_same_with_a_pool_so_small_that_it_must_evict(tiny_recipe, spans):
    with Runtime(load_recipe(tiny_recipe)) as runtime:
        jobs = [(task, seed) for seed, task in enumerate(runtime.engine.spec.env.tasks("train")[:8])]

        def turns():
            spans.clear()
            episodes = runtime.engine.play(jobs, runtime.actor.agent(1.0), runtime.experience)
            return [tokens for episode in episodes for tokens in episode.tokens()]

        expected, unhindered, longest = turns(), computed(spans), max(len(span.path) for span in spans)
        runtime.policy.limits.cached_tokens = longest
        found = turns()
    assert computed(spans) > unhindered
    assert max(max(span.path) for span in spans) < longest / 0.9
    assert [(one.added, one.reply) for one in found] == [(one.added, one.reply) for one in expected]
    for one, other in zip(found, expected, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(1, 150), st.integers(0, 6))
def test_any_pool_gives_the_same_replies_however_long_episodes_are_away(policy, tokens, longest_absence):
    rng = random.Random(0)
    found = play(with_pool(policy, tokens), 4, 3, lambda: rng.randint(0, longest_absence))
    assert found == play(with_pool(policy, 10_000), 4, 3)


@pytest.mark.slow
def test_episodes_that_overfill_the_pool_take_turns_and_do_not_evict_each_other_on_every_turn(policy, spans):
    rng = random.Random(0)
    play(with_pool(policy, 10_000), 12, 10)
    unhindered = computed(spans)
    spans.clear()
    play(with_pool(policy, unhindered // 3), 12, 10, lambda: rng.randint(0, 3))
    assert unhindered < computed(spans) < 2 * unhindered  # Prefilling every turn would be over 5 times.


def test_a_conversation_that_never_comes_back_gives_way_while_another_is_sampled(policy, monkeypatch):
    monkeypatch.setattr(block_manager, "_PATIENCE", 3)
    sampler = with_pool(policy, 90)
    complete(sampler, [Prompt([1] * 50, 0, Episode(Task("t", "t"), 1))], DECODING)
    long, waiting = Prompt([2], 0, decoding=Decoding(1.0, 20, frozenset())), Prompt([3] * 50, 0)
    assert complete(sampler, [Prompt([4], 0)], Decoding(1.0, 1, frozenset()))
    while not (samples := sampler.advance([long, waiting], DECODING))[1]:
        assert samples[0] is None
    assert samples[1].ids == complete(PlainSampler(policy), [waiting], DECODING)[0].ids


def test_the_pool_is_the_lesser_of_what_is_needed_and_what_is_free_but_holds_one_context(policy, monkeypatch):
    def tokens(needed, free_gib, beside_training=False):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free_gib * 2**30))
        policy.limits.cached_tokens = needed
        return pool_tokens_now(policy, beside_training)

    in_a_gib = 2**30 / (2 * 2 * 2 * 16 * 4)  # Layers, key and value, heads, head width, float32.
    assert tokens(900, 12) == 1000
    assert tokens(None, 12) == 8 * in_a_gib
    assert tokens(None, 12, beside_training=True) == 2 * in_a_gib
    assert tokens(None, 1) == policy.settings.max_length


def test_a_second_pool_that_runs_out_of_memory_shrinks_below_a_context_and_the_next_first_one_is_only_halved(
    random_models, monkeypatch
):
    policy, memory = tuned_policy(random_models["llama"], quantization="none"), SimpleNamespace(available=12 * 2**30)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    prompts, compute = [Prompt([seed] * 10, seed) for seed in range(2)], KVPool.compute
    expected, first = complete(PolicySampler(policy), prompts, DECODING), pool_tokens_now(policy, False)

    def within_memory(pool, *given):
        if pool._capacity >= policy.settings.max_length:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return compute(pool, *given)

    monkeypatch.setattr(KVPool, "compute", within_memory)
    memory.available = 2**30
    assert [one.ids for one in complete(PolicySampler(policy), prompts, DECODING)] == [one.ids for one in expected]
    memory.available = 12 * 2**30
    assert pool_tokens_now(policy, False) == first / 2


def test_on_a_cpu_the_pool_takes_only_what_is_used(policy):
    sampler = with_pool(policy, None)
    complete(sampler, [Prompt([1] * 50, 0)], DECODING)
    assert max(stored.shape[2] for stored in sampler._pool._layers.values()) < 70
