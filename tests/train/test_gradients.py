"""The GRPO update, against TRL's and against the plain path."""

import copy
import random

import datasets
import pytest
import torch
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from localrl.models import logprobs
from localrl.models.packing import pack, segments
from localrl.recipe.grpo import GrpoSettings
from localrl.records import Tokens
from localrl.train.grpo.loss import clipped_loss
from localrl.train.grpo.update import Updater
from tests.support.groups import branching_groups, rollout
from tests.support.models import gradient, perturb, reference_logprobs, relative_error, tuned_policy


@pytest.mark.parametrize(("scale", "kl", "temperature"), [(False, 0.0, 1.0), (True, 0.0, 0.7), (False, 0.1, 0.7)])
def test_the_gradient_equals_grpo_trainers(random_models, tmp_path, scale, kl, temperature):
    """TRL samples a batch and scores it. Both sides then train on it with a moved policy, so that clipping acts."""
    folder = random_models["llama"]
    ours, theirs = tuned_policy(folder), tuned_policy(folder)
    start = theirs.weights()
    rewards = []

    def reward(completion_ids, **_):
        rewards.extend(float(sum(ids) % 7) for ids in completion_ids)
        return rewards

    config = GRPOConfig(
        output_dir=str(tmp_path),
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=8,
        num_generations=4,
        num_iterations=2,
        max_completion_length=12,
        temperature=temperature,
        beta=kl,
        epsilon=0.2,
        epsilon_high=0.28,
        loss_type="dapo",
        scale_rewards="group" if scale else "none",
        generation_kwargs={"sequence_bias": [[[2], 3.0]]},  # Replies end at various lengths.
        report_to="none",
    )
    prompts = [{"prompt": text} for text in ("the kettle was on", "the stove was the kettle on the stove")]
    trainer = GRPOTrainer(
        theirs.model,
        reward,
        config,
        datasets.Dataset.from_list(prompts),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )
    for name, parameter in theirs.model.named_parameters():  # TRL casts to bfloat16, and adds a reference adapter.
        if ".lora_" in name:
            parameter.data = start[name.replace(".ref.", ".default.")].clone()
    theirs.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([prompt for prompt in prompts for _ in range(4)])
    assert len(set(batch["completion_mask"].sum(1).tolist())) > 1

    episodes = []
    for row, value in enumerate(rewards):
        prompt = batch["prompt_ids"][row][batch["prompt_mask"][row] > 0].tolist()
        real = batch["completion_mask"][row] > 0
        reply, sampled = batch["completion_ids"][row][real].tolist(), batch["old_per_token_logps"][row][real].tolist()
        episodes.append(rollout([Tokens(0, prompt, reply, sampled)], value))
    updater = Updater(ours, GrpoSettings(scale_advantages=scale, kl=kl, temperature=temperature))
    perturb(ours, seed=1)
    trained = {name: p for name, p in theirs.model.named_parameters() if name in start}
    for name, weight in ours.weights().items():
        trained[name].data = weight

    trainer.compute_loss(theirs.model, batch).backward()
    sums = updater.accumulate([episodes[:4], episodes[4:]])
    assert sums["clipped"] > 0
    assert relative_error(gradient(ours), torch.cat([p.grad.flatten() for p in trained.values()])) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
@pytest.mark.parametrize(("budget", "checkpointing"), [(4096, False), (4096, True), (300, False), (16, True)])
def test_the_tree_and_the_plain_path_agree(random_models, architecture, budget, checkpointing):
    policy = tuned_policy(random_models[architecture], token_budget=budget, gradient_checkpointing=checkpointing)
    groups, updater = branching_groups(policy), Updater(policy, GrpoSettings(kl=0.1))
    perturb(policy, seed=1)
    tree, tree_gradient = updater.accumulate(groups), gradient(policy)
    policy.shares_prefixes = False
    plain = updater.accumulate(groups)
    assert relative_error(tree_gradient, gradient(policy)) < 1e-4
    assert tree["kl"] == pytest.approx(plain["kl"], rel=1e-3)
    assert tree["packed_tokens"] < plain["packed_tokens"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("prefix", [30, 300])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_long_branches_of_one_prefix_are_computed_once_and_give_the_plain_gradient(random_models, prefix, precision):
    policy, rng = tuned_policy(random_models["qwen3"], token_budget=16, precision=precision), random.Random(0)
    opening = rng.choices(range(250), k=prefix)
    turns = [Tokens(0, [*opening, n, *rng.choices(range(250), k=199)], [5, 6, 7], [-5.0] * 3) for n in range(3)]
    groups, updater = (
        [[rollout([turn], n**2) for n, turn in enumerate(turns)]],
        Updater(policy, GrpoSettings(clip_low=0.99, clip_high=99)),
    )
    assert updater.accumulate(groups)["packed_tokens"] == prefix + 3 * 202
    in_parts, policy.shares_prefixes = gradient(policy), False
    updater.accumulate(groups)
    assert relative_error(in_parts, gradient(policy)) < (1e-4 if precision == "float32" else 0.05)


@pytest.mark.parametrize(("architecture", "share"), [("llama", True), ("llama", False), ("qwen3_5_text", False)])
def test_packed_logprobs_are_those_of_each_turn_alone(random_models, architecture, share):
    policy = tuned_policy(random_models[architecture], share)
    sums = Updater(policy, GrpoSettings()).accumulate(branching_groups(policy))
    assert sums["sampler_gap"] / sums["trained_tokens"] < 2e-5


@pytest.mark.parametrize("share", [True, False])
def test_logits_are_taken_in_chunks_and_only_where_a_reply_is_predicted(random_models, monkeypatch, share):
    """An observation is context and never a target: the loss has no term for it."""
    monkeypatch.setattr(logprobs, "LOGIT_ROWS", 4)
    policy, rows = tuned_policy(random_models["llama"]), []
    prompt, first, observation, second = list(range(30)), [5, 6, 7], list(range(40, 60)), [8, 9, 10]
    expected = torch.cat(
        [reference_logprobs(policy, prompt, first), reference_logprobs(policy, prompt + first + observation, second)]
    )
    policy.head.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    (packed,) = pack(segments([Tokens(0, prompt, first), Tokens(33, observation, second)]), 100, share)
    assert torch.allclose(logprobs.token_logprobs(policy, packed), expected, atol=1e-4)
    assert rows == [4, 2]


def test_a_flat_group_is_not_computed_and_skipping_it_leaves_the_gradient_alone(random_models):
    policy = tuned_policy(random_models["llama"])
    lively, flat = branching_groups(policy)
    for episode in flat:
        episode.rewards = {"r": 1.0}
    nearly_flat = copy.deepcopy(flat)
    nearly_flat[0].rewards["r"] += 1e-7
    updater = Updater(policy, GrpoSettings())
    skipped, skipped_gradient = updater.accumulate([lively, flat]), gradient(policy)
    computed = updater.accumulate([lively, nearly_flat])
    assert (skipped["flat_groups"], computed["flat_groups"]) == (1, 0)
    assert skipped["packed_tokens"] < computed["packed_tokens"]
    assert relative_error(skipped_gradient, gradient(policy)) < 1e-4


def test_clipping_is_asymmetric():
    ratios, advantages = torch.tensor([1.25, 1.5, 0.5, 0.5, 1.5]), torch.tensor([1.0, 1.0, 1.0, -1.0, -1.0])
    loss, clipped = clipped_loss(ratios.log(), torch.zeros(5), advantages, 0.2, 0.28)
    assert loss.tolist() == pytest.approx([-1.25, -1.28, -0.5, 0.8, 1.5])
    assert clipped.tolist() == [False, True, False, True, False]


def test_one_step_at_a_tiny_rate_moves_a_float32_adapter_on_a_bfloat16_base(random_models):
    groups = branching_groups(tuned_policy(random_models["llama"]))
    policy = tuned_policy(random_models["llama"], precision="bfloat16")
    before = policy.weights()
    Updater(policy, GrpoSettings(learning_rate=1e-6)).update(groups)
    assert all(weight.dtype == torch.float32 for weight in policy.weights().values())
    assert all((weight != before[name]).float().mean() > 0.95 for name, weight in policy.weights().items())


@pytest.mark.slow
def test_a_float16_overflow_is_retried_and_loses_no_step(random_models, monkeypatch):
    exact = tuned_policy(random_models["llama"], quantization="none")
    groups = branching_groups(exact)
    for episode in groups[0]:
        episode.rewards["r"] *= 1000
    monkeypatch.setattr("localrl.models.policy.pick_dtype", lambda setting, device: torch.float16)
    half = Updater(tuned_policy(random_models["llama"], quantization="none"), GrpoSettings())
    scale, norm = half.optimizer.scale(), half.update(groups)["grad_norm"]
    assert half.optimizer.scale() < scale
    assert norm == pytest.approx(Updater(exact, GrpoSettings()).update(groups)["grad_norm"], rel=0.02)
