"""A GPU too small is played by a layer that raises torch's own error, once the layer before it has done its work."""

import pytest
import torch

import localrl
from localrl.preflight.longest import try_longest_grpo
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.loading import load_recipe
from localrl.rollout.agents.model import ModelAgent
from localrl.runtime.loading import Runtime
from localrl.sampling.policy_sampler import PolicySampler
from localrl.train.grpo.update import Updater
from tests.support.groups import branching_groups
from tests.support.models import gradient, relative_error, tuned_policy

pytestmark = pytest.mark.slow


def run_out(policy, when):
    def check(layer, inputs):
        if when(inputs[0].shape[:2].numel()):
            raise torch.OutOfMemoryError("CUDA out of memory")

    return policy.decoder.layers[-1].register_forward_pre_hook(check)


@pytest.mark.parametrize("share", [True, False])
def test_an_update_is_retried_in_smaller_passes_with_the_same_gradient(random_models, share, capsys):
    policy = tuned_policy(random_models["llama"], share, token_budget=600, gradient_checkpointing=False)
    groups, updater = branching_groups(policy), Updater(policy, GrpoSettings())
    updater.accumulate(groups)
    expected, passes = gradient(policy), []
    run_out(policy, lambda tokens: passes.append(tokens) or len(passes) == 2)  # The first has left a gradient.
    updater.accumulate(groups)
    assert max(passes[2:]) < max(passes[:2])
    assert relative_error(gradient(policy), expected) < 1e-4
    assert "Out of memory" in capsys.readouterr().err


def test_an_episode_that_cannot_fit_is_explained(random_models):
    policy = tuned_policy(random_models["llama"])
    groups = branching_groups(policy)
    run_out(policy, lambda tokens: tokens > 50)
    with pytest.raises(localrl.RunError, match="cannot be divided"):
        Updater(policy, GrpoSettings()).accumulate(groups)


@pytest.mark.parametrize("share", ["true", "false"])
def test_fewer_live_rollouts_play_the_same_episodes(tiny_recipe, share):
    recipe = load_recipe(tiny_recipe, [f"model.share_prefixes={share}"])
    runtime, passes = Runtime(recipe), []

    def play():
        agent = ModelAgent(PolicySampler(runtime.policy), runtime.chat, recipe.agent, recipe.model.max_length, 1.0)
        jobs = [(task, seed) for seed, task in enumerate(runtime.engine.spec.env.tasks("train")[:8])]
        return [[turn.tokens.reply for turn in e.turns] for e in runtime.engine.play(jobs, agent, runtime.experience)]

    expected = play()
    run_out(runtime.policy, lambda tokens: passes.append(tokens) or len(passes) in (3, 20))
    assert play() == expected
    assert runtime.policy.limits.rollouts == 2


def test_the_longest_case_is_tried_and_leaves_no_trace(random_models):
    policy, passes = tuned_policy(random_models["llama"], max_length=400), []
    weights, state = policy.weights(), torch.get_rng_state()
    run_out(policy, passes.append)
    try_longest_grpo(policy)
    assert max(passes) > 490
    assert all(parameter.grad is None for parameter in policy.parameters().values())
    assert all(torch.equal(weight, weights[name]) for name, weight in policy.weights().items())
    assert torch.equal(torch.get_rng_state(), state)
    run_out(policy, lambda tokens: tokens > 400)
    with pytest.raises(localrl.RunError, match="an episode of 400 tokens"):
        try_longest_grpo(policy)
