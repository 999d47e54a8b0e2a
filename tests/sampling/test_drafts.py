import itertools
import random
from collections import Counter

import pytest
import torch

from localrl.recipe.loading import load_recipe
from localrl.runtime.loading import Runtime
from localrl.sampling import shared
from localrl.sampling.drafts import Drafter, as_text
from localrl.sampling.paged import KVPool
from localrl.sampling.plain import PlainSampler
from localrl.sampling.protocol import Decoding, Prompt, complete
from localrl.sampling.shared import SharedSampler
from tests.support.models import random_model, reference_logprobs, small_tokenizer, tuned_policy

KINDS = 3


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """With three tokens in its vocabulary, any guess is often right and often wrong."""
    folder = tmp_path_factory.mktemp("three")
    random_model("qwen3", small_tokenizer(["a"]), folder, vocab_size=KINDS)
    return tuned_policy(folder, quantization="none", token_budget=64)


@pytest.fixture
def wild_drafts(monkeypatch):
    """Random drafts of any length that is allowed. It lists them."""
    rng, drafts = random.Random(0), []

    def draft(self, context, most, stop_ids):
        drafts.append(rng.choices(range(KINDS), k=rng.randint(0, max(min(most, 8), 0))))
        return drafts[-1]

    monkeypatch.setattr(Drafter, "draft", draft)
    return drafts


@pytest.mark.slow
def test_replies_have_the_models_own_distribution_under_drafts_that_favour_one_token(policy, monkeypatch):
    monkeypatch.setattr(Drafter, "draft", lambda self, context, most, stop_ids: [0] * most)
    monkeypatch.setattr(shared, "MOST_DRAFTED", 10**6)
    policy.limits.cached_tokens = None
    prompt, size, sampler = [0, 1, 2, 1], 6000, SharedSampler(policy)
    prompts, decoding = [Prompt(prompt, seed) for seed in range(size)], Decoding(1.5, 3, frozenset())
    at_once = dict(zip(prompts, sampler.advance(prompts, decoding), strict=True))
    samples = [*filter(None, at_once.values()), *complete(sampler, [p for p in prompts if not at_once[p]], decoding)]
    assert 0.02 < sum(map(bool, at_once.values())) / size < 0.9

    counts, replies = Counter(tuple(sample.ids) for sample in samples), list(itertools.product(range(KINDS), repeat=3))
    expected = size * torch.stack([reference_logprobs(policy, prompt, list(ids), 1.5).sum().exp() for ids in replies])
    assert expected.min() > 5
    chi_squared = ((torch.tensor([counts[ids] for ids in replies]) - expected) ** 2 / expected).sum()
    assert chi_squared < 45.6  # The 99th percentile, with 26 degrees of freedom.


@pytest.mark.parametrize("pool", [None, 30])
@pytest.mark.parametrize(
    "decoding", [Decoding(1.0, 12, frozenset()), Decoding(2.0, 12, frozenset([2])), Decoding(0, 6, frozenset())]
)
def test_any_draft_gives_the_tokens_and_logprobs_of_the_plain_sampler(policy, wild_drafts, decoding, pool):
    policy.limits.cached_tokens = pool
    histories = [[0, 1] * 7, [0, 1] * 7, [0, 1] * 7 + [0], [0, 1] * 6, [1], [0, 1] * 7]
    prompts = [Prompt(ids, seed) for seed, ids in enumerate(histories)]
    prompts += [Prompt([1], 9, watch=lambda ids: len(ids) < 3), Prompt([1], 9, decoding=Decoding(0.5, 5, frozenset()))]
    drafted, plain = (complete(kind(policy), prompts, decoding) for kind in (SharedSampler, PlainSampler))
    assert any(wild_drafts)
    for one, other in zip(drafted, plain, strict=True):
        assert one.ids == other.ids
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)


@pytest.mark.slow
def test_drafts_save_passes_of_a_trained_agent_and_change_no_episode(tiny_recipe, monkeypatch):
    passes, compute = [], KVPool.compute
    monkeypatch.setattr(KVPool, "compute", lambda *given: passes.append(1) or compute(*given))
    with Runtime(load_recipe(tiny_recipe, ["agent.parallel=2"])) as runtime:
        jobs = [(task, seed) for seed, task in enumerate(runtime.engine.spec.env.tasks("train")[:24])]
        actor = runtime.actor

        def replies():
            passes.clear()
            episodes = runtime.engine.play(jobs, actor.agent(1.0), runtime.experience)
            return [tokens.reply for episode in episodes for tokens in episode.tokens()], len(passes)

        drafted, fewer = replies()
        monkeypatch.setattr(shared, "MOST_DRAFTED", 0)
        plain, more = replies()
    assert drafted == plain
    assert fewer < more


def test_a_reply_that_repeats_itself_takes_far_fewer_steps_than_tokens(policy):
    policy.limits.cached_tokens = None
    sampler, prompt, greedy = SharedSampler(policy), Prompt([0, 1, 2], 0), Decoding(0, 90, frozenset())
    steps = next(step for step in itertools.count(1) if sampler.advance([prompt], greedy)[0])
    assert steps < 45


def test_a_copy_of_the_context_is_drafted_once_copying_has_proved_right_and_noise_never_is():
    rng, copying, noisy = random.Random(0), Drafter(0.6), Drafter(0.3)
    for lap in range(20):
        quoted = rng.sample(range(1000), 30)
        context = as_text(quoted + quoted[:10])
        if lap in (0, 19):
            assert copying.draft(context, 5, frozenset()) == (quoted[10:15] if lap else [])
            assert copying.draft(context, 5, frozenset([quoted[12]])) == (quoted[10:12] if lap else [])
        assert noisy.draft(context, 5, frozenset()) == []
        copying.learn(context, quoted[10:])
        noisy.learn(context, rng.sample(range(1000), 20))
