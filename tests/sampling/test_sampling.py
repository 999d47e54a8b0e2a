import math
import random
from array import array
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from localrl import InputError
from localrl.models import fused_lora
from localrl.models.devices import pick_dtype
from localrl.models.logprobs import token_logprobs
from localrl.models.packing import pack, segments
from localrl.models.policy import Policy
from localrl.preflight.sharing import choose_paths
from localrl.recipe.model import ModelSettings
from localrl.records import Tokens
from localrl.sampling import paged, policy_sampler, shared
from localrl.sampling.decode import Decoder, decode_step
from localrl.sampling.plain import PlainSampler
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.prefixes import PrefixCache
from localrl.sampling.protocol import Decoding, Prompt, complete
from localrl.sampling.shared import SharedSampler
from tests.support.models import perturb, random_model, reference_logprobs, small_tokenizer, tuned_policy

PROBE = list(range(10, 35))


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [("llama", SharedSampler), ("qwen3", SharedSampler), ("llama", PlainSampler), ("qwen3_5_text", PlainSampler)],
)
def test_logprobs_are_the_models_own_through_forks_rewrites_and_evictions(random_models, architecture, kind):
    policy = tuned_policy(random_models[architecture], token_budget=200)
    sampler, rng = kind(policy), random.Random(0)
    decoding = Decoding(0.7, 5, frozenset(range(0, 256, 4)))

    def noise(length):
        return [rng.randrange(250) for _ in range(length)]

    prefix = noise(300)
    histories = [prefix + noise(3), prefix, prefix, prefix[:40], noise(1)]
    for _ in range(4):
        samples = complete(sampler, [Prompt(ids, rng.randrange(3)) for ids in histories], decoding)
        for ids, sample in zip(histories, samples, strict=True):
            assert sample.logprobs == pytest.approx(reference_logprobs(policy, ids, sample.ids, 0.7).tolist(), abs=2e-4)
            assert not decoding.stop_ids & set(sample.ids[:-1])
            assert len(sample.ids) == 5 or sample.ids[-1] in decoding.stop_ids
        grown = [ids + sample.ids + noise(rng.randrange(9)) for ids, sample in zip(histories, samples, strict=True)]
        histories = [*rng.sample(grown, 3), grown[0][:20] + noise(30), histories[1]]


@pytest.mark.parametrize("settings", [{}, {"unpack_gib": 0}, {"quantization": "none"}])
@pytest.mark.parametrize("waste", [0, 12])
def test_a_frozen_copy_samples_as_the_model_did_whatever_the_trainer_does_next(
    random_models, monkeypatch, settings, waste
):
    monkeypatch.setattr(paged, "_MOST_WASTE", waste)
    policy = tuned_policy(random_models["qwen3"], **settings)
    sampler, weights = PolicySampler(policy), policy.weights()
    with torch.no_grad(), policy.training():
        for parameter in policy.parameters().values():
            parameter.add_(1)
        (sample,) = complete(sampler, [Prompt(PROBE, 0)], Decoding(1.0, 6, frozenset()))
    policy.set_weights(weights)
    assert sample.logprobs == pytest.approx(reference_logprobs(policy, PROBE, sample.ids).tolist(), abs=1e-4)


@pytest.mark.parametrize("most", [1, 60, math.inf])
def test_contexts_that_are_gathered_in_groups_give_the_models_own_logprobs(random_models, monkeypatch, most):
    monkeypatch.setattr(paged, "_MOST_WASTE", 0)
    monkeypatch.setitem(paged.MOST_GATHERED, "cpu", most)
    policy = tuned_policy(random_models["llama"])
    prompts = [Prompt(PROBE[:kept] + [7 + seed] * (9 - seed), seed) for seed, kept in enumerate((20, 3, 12, 20, 1))]
    samples = complete(PolicySampler(policy), prompts, Decoding(1.0, 4, frozenset()))
    for prompt, sample in zip(prompts, samples, strict=True):
        assert sample.logprobs == pytest.approx(reference_logprobs(policy, prompt.ids, sample.ids).tolist(), abs=1e-4)


def test_a_prompt_joins_and_the_weights_change_in_the_middle_of_a_reply(random_models):
    policy, decoding = tuned_policy(random_models["llama"]), Decoding(1.0, 5, frozenset())
    sampler, old = PolicySampler(policy, 0), policy.weights()
    early, late = Prompt(PROBE, 0), Prompt(PROBE[:20] + [7] * 9, 1)
    assert [sampler.advance(prompts, decoding) for prompts in ([early], [early, late])] == [[None], [None, None]]
    perturb(policy, seed=1)
    sampler.follow(1)
    samples = complete(sampler, [early, late], decoding)
    assert [sample.versions for sample in samples] == [[0, 0, 1, 1, 1], [0, 1, 1, 1, 1]]
    for prompt, sample in zip((early, late), samples, strict=True):
        new = reference_logprobs(policy, prompt.ids, sample.ids)
        with policy.using(old):
            expected = torch.where(
                torch.tensor(sample.versions) == 1, new, reference_logprobs(policy, prompt.ids, sample.ids)
            )
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 2), max_size=5), st.integers(0, 5)), max_size=20))
def test_each_held_prefix_has_one_slot_and_no_other_has_any(moves):
    prefixes, held = PrefixCache(), []
    for drop, ids, known in moves:
        if drop and held:
            cut_ids, cut = held[known % len(held)]
            prefixes.truncate(cut, max(len(cut_ids) - known, 0))
        prefixes.follow(path := array("q"), ids[:known])
        prefixes.follow(path, ids[len(path) : known + 1])
        prefixes.extend(path, ids[len(path) :])
        held.append((ids, path))
        pairs = {(tuple(ids[: n + 1]), slot) for ids, path in held for n, slot in enumerate(path)}
        assert len(pairs) == len(dict(pairs)) == len({slot for _, slot in pairs}) == len(prefixes)


def test_a_reply_depends_on_its_seed_and_not_on_the_batch_or_the_sampler(random_models):
    policy, decoding = tuned_policy(random_models["llama"]), Decoding(1.0, 6, frozenset())
    prompts = [Prompt(PROBE, seed) for seed in range(4)]
    together = [sample.ids for sample in complete(SharedSampler(policy), prompts, decoding)]
    assert together == [complete(PlainSampler(policy), [prompt], decoding)[0].ids for prompt in prompts]
    assert len(set(map(tuple, together))) == 4


def test_shared_prefixes_and_earlier_turns_are_computed_once_and_finished_episodes_are_freed(
    random_models, monkeypatch
):
    runs, compute = [], paged.KVPool.compute
    monkeypatch.setattr(paged.KVPool, "compute", lambda *given: runs.extend(given[-1]) or compute(*given))
    monkeypatch.setattr(shared, "MOST_DRAFTED", 0)
    sampler, greedy = SharedSampler(tuned_policy(random_models["llama"])), Decoding(0, 3, frozenset())
    (reply, *_) = complete(sampler, [Prompt(PROBE, seed) for seed in range(8)], greedy)
    assert sum(len(run.ids) for run in runs) == len(PROBE) + 2
    runs.clear()
    complete(sampler, [Prompt([*PROBE, *reply.ids, 7, 7], 0)], greedy)
    assert sum(len(run.ids) for run in runs) == 1 + 2 + 2
    for start in range(50):
        complete(sampler, [Prompt([start, *PROBE], 0)], greedy)
    assert max(slot for run in runs for slot in run.path) < 2 * len(PROBE)


def test_tokens_are_drawn_in_proportion():
    decoders = [Decoder(Prompt([0], seed)) for seed in range(4000)]
    decode_step(decoders, torch.tensor([[0.0, 1.0, 2.0, 0.0]]).log(), Decoding(0.5, 1, frozenset()), rows=[0] * 4000)
    counts = Counter(decoder.sample.ids[0] for decoder in decoders)
    assert set(counts) == {1, 2}
    assert counts[2] / 4000 == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_the_start_up_check_passes_sound_models(random_models, architecture, precision):
    policy = tuned_policy(random_models[architecture], share=False, precision=precision)
    choose_paths(policy, PROBE)
    assert policy.shares_prefixes


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_start_up_check_catches_a_mask_that_is_dropped_in_train_mode(random_models, precision, capsys):
    policy = tuned_policy(random_models["llama"], precision=precision)

    def drop_mask(module, args, kwargs):
        return args, kwargs | {"attention_mask": torch.ones_like(kwargs["input_ids"])} if module.training else kwargs

    policy.decoder.register_forward_pre_hook(drop_mask, with_kwargs=True)
    choose_paths(policy, PROBE)
    assert not policy.shares_prefixes
    assert "see each other" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_start_up_check_catches_a_sampler_that_ignores_the_adapter(random_models, monkeypatch, capsys, precision):
    policy, freeze = Policy(ModelSettings(name=str(random_models["llama"]), precision=precision)), policy_sampler.frozen

    def without_adapter(policy):
        with policy.model.disable_adapter():
            return freeze(policy)

    monkeypatch.setattr(policy_sampler, "frozen", without_adapter)
    choose_paths(policy, PROBE)
    assert not policy.shares_prefixes
    assert "does not follow the adapter" in capsys.readouterr().err


def test_the_start_up_check_catches_a_wrong_gradient(random_models, monkeypatch, capsys):
    policy, backward = tuned_policy(random_models["llama"]), fused_lora._Projection.backward
    monkeypatch.setattr(fused_lora._Projection, "backward", lambda context, gradient: backward(context, 0.9 * gradient))
    choose_paths(policy, PROBE)
    assert not policy.shares_prefixes
    assert "the gradient of a prefix tree is off" in capsys.readouterr().err


def test_every_projection_of_linear_attention_is_adapted_and_no_row_sees_another(random_models):
    policy = tuned_policy(random_models["qwen3_5_text"], share=False)
    adapted = {name.split(".")[-4] for name in policy.parameters() if ".linear_attn." in name}
    assert adapted == {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}

    def beside(neighbour):
        sequences = [segments([Tokens(0, prompt, [5, 6])])[0] for prompt in (neighbour, PROBE)]
        (packed,) = pack(sequences, 4096, share=False)
        with policy.training():
            return token_logprobs(policy, packed).view(2, 2)[list(packed.members).index(1)]

    for neighbour in ([7] * 3, [8] * 90):
        assert torch.allclose(beside(neighbour), reference_logprobs(policy, PROBE, [5, 6]), atol=1e-4)


def test_linear_attention_and_sliding_windows_take_the_plain_path(random_models, tmp_path, capsys):
    random_model("mistral", small_tokenizer(["a"]), tmp_path, sliding_window=4096)
    for folder, cause in [(random_models["qwen3_5_text"], "linear attention"), (tmp_path, "sliding attention")]:
        policy = tuned_policy(folder)
        choose_paths(policy, PROBE)
        assert not policy.shares_prefixes
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("phi3", {"sliding_window": 8192}),
        ("cohere", {"logit_scale": 0.25}),
        ("gemma2", {"final_logit_softcapping": 1.0}),
    ],
)
def test_a_window_that_holds_the_context_and_scaled_or_capped_logits_take_the_fast_paths(
    tmp_path, architecture, changes
):
    random_model(architecture, small_tokenizer(["a"]), tmp_path, pad_token_id=None, **changes)
    choose_paths(policy := tuned_policy(tmp_path, max_length=4096), PROBE)
    assert policy.sampler == "shared"


def test_a_model_that_rescales_its_logits_is_refused(tmp_path):
    random_model("granite", small_tokenizer(["a"]), tmp_path, logits_scaling=8.0)
    with pytest.raises(InputError, match="rescales"):
        choose_paths(tuned_policy(tmp_path), PROBE)


def test_an_adapter_of_another_model_is_refused(random_models, tmp_path):
    policy = tuned_policy(random_models["qwen3_5_text"])
    policy.save(tmp_path)
    other = policy.settings.model_copy(update={"name": str(random_models["llama"]), "adapter": str(tmp_path)})
    with pytest.raises(InputError, match="other weights"):
        Policy(other)
    (tmp_path / "training.json").unlink()  # As from another tool.
    with pytest.raises(InputError, match="does not fit"):
        Policy(other)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 9), torch.bfloat16)])
def test_precision_follows_compute_capability(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert pick_dtype("auto", torch.device("cuda")) == dtype
    if dtype == torch.float16:
        with pytest.raises(InputError, match="no bfloat16"):
            pick_dtype("bfloat16", torch.device("cuda"))
