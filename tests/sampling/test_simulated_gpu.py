"""The GPU's path, on a simulated one. A count that rises here is a new wait or kernel in every step of a real run."""

import gc
import weakref
from collections import Counter

import pytest
import torch

from benchmarks.decode_step import count
from localrl.models.attention import additive
from localrl.recipe.grpo import GrpoSettings
from localrl.sampling.drafts import Drafter
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.pool_size import pool_tokens_now
from localrl.sampling.protocol import Decoding, Prompt, complete
from localrl.train.grpo.update import Updater
from tests.support.gpu import simulated_gpu
from tests.support.groups import branching_groups
from tests.support.models import gradient, relative_error, tuned_policy


def kinds(events):
    return Counter(event.kind for event in events)


def test_the_simulation_refuses_mixed_devices_and_sees_each_wait_and_mask_copy():
    with simulated_gpu() as gpu:
        there, here = torch.ones(1, 1, 3, 3, device="cuda"), torch.ones(3)
        assert ((there + 1).device.type, there.cpu().device.type, here.device.type) == ("cuda", "cpu", "cpu")
        with pytest.raises(RuntimeError, match="same device"):
            there + here
        with pytest.raises(TypeError, match="numpy"):
            there.numpy()
        with gpu.recording() as events:
            there.sum().item(), there.tolist(), there.cpu(), there[there > 0], here.to("cuda")
            for mask in (there, additive(there > 0, there.dtype)):
                torch.nn.functional.scaled_dot_product_attention(there, there, there, attn_mask=mask)
    assert [kinds(events)[kind] for kind in ("read", "upload", "mask copy")] == [4, 1, 1]
    assert not torch.cuda.is_available()


@pytest.mark.slow
def test_a_decode_step_of_qwen3s_shape_keeps_to_its_kernels_bytes_and_waits():
    counts = count(batch=8, context=999)
    assert counts.kernels_a_layer <= 45
    assert 1 <= counts.attention_over_cache <= 1.5
    assert (counts.reads, counts.uploads, counts.mask_copies) == (1, 3, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "share"), [("qwen3", True), ("qwen3_5_text", False)])
def test_prefill_drafts_and_eviction_give_the_cpus_replies(random_models, monkeypatch, architecture, share):
    monkeypatch.setattr(Drafter, "draft", lambda self, context, most, stop_ids: [7] * min(most, 2))
    prompts = [Prompt([5] * 20 + [seed] * 3 * seed, seed) for seed in range(6)]

    def replies():
        policy = tuned_policy(random_models[architecture], share)
        policy.limits.cached_tokens = 50
        return [sample.ids for sample in complete(PolicySampler(policy), prompts, Decoding(1.0, 4, frozenset()))]

    expected = replies()
    with simulated_gpu():
        assert replies() == expected


@pytest.mark.slow
def test_the_pool_is_allocated_once_in_the_models_precision_and_is_freed_with_its_sampler(random_models):
    with simulated_gpu(gib=80):
        policy = tuned_policy(random_models["llama"], precision="auto", memory_gib=13)
        assert pool_tokens_now(policy, False) == 8 * 2**30 / (2 * 2 * 2 * 16 * 2)
        policy.limits.cached_tokens = 900
        sampler, decoding = PolicySampler(policy, 0), Decoding(1.0, 2, frozenset())
        complete(sampler, [Prompt([1], 0)], decoding)
        first = weakref.ref(sampler._sampler._pool._layers[0])
        assert (first().shape[2], first().dtype, first().is_cuda) == (1000, torch.bfloat16, True)
        sampler.follow(1)
        complete(sampler, [Prompt([seed] * 300, seed) for seed in range(4)], decoding)
        assert sampler._sampler._pool._layers[0] is first()
        gc.disable()
        try:
            del sampler
            assert first() is None
        finally:
            gc.enable()


@pytest.mark.slow
def test_a_pool_that_only_a_cycle_holds_is_freed_before_the_next_is_sized(random_models):
    with simulated_gpu():
        policy = tuned_policy(random_models["llama"])
        policy.limits.cached_tokens = 90
        cycle = [PolicySampler(policy)]
        cycle.append(cycle)
        complete(cycle[0], [Prompt([1], 0)], Decoding(1.0, 1, frozenset()))
        pool = weakref.ref(cycle[0]._sampler._pool)
        gc.disable()
        try:
            del cycle
            pool_tokens_now(policy, False)
            assert pool() is None
        finally:
            gc.enable()


@pytest.mark.slow
def test_a_grpo_update_gives_the_cpus_gradient_and_keeps_to_its_waits(random_models):
    policy = tuned_policy(random_models["qwen3"], token_budget=600)
    groups = branching_groups(policy)
    Updater(policy, GrpoSettings()).accumulate(groups)
    expected = gradient(policy)
    with simulated_gpu() as gpu:
        policy = tuned_policy(random_models["qwen3"], token_budget=600)
        updater, before = Updater(policy, GrpoSettings()), policy.weights()
        updater.accumulate(groups)
        assert relative_error(gradient(policy).cpu(), expected) < 1e-4
        with gpu.recording() as events:
            updater.update(groups)
        assert any(not torch.equal(weight, before[name]) for name, weight in policy.weights().items())
    assert kinds(events)["mask copy"] == 0
    assert kinds(events)["read"] <= 35
    assert kinds(events)["upload"] <= 40
