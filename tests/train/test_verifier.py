"""A distilled verifier, on a tiny model."""

import json
import shutil
from contextlib import nullcontext
from itertools import permutations, product

import pytest

import localrl
from localrl import InputError, RunError
from localrl.harness.experience import Experience
from localrl.harness.verifier.questions import Question
from localrl.recipe.loading import load_recipe
from localrl.records import Action
from localrl.runs.logs import read_episodes
from localrl.runtime.eval_models import local_model, score_model
from localrl.runtime.loading import Runtime
from localrl.sampling.policy_sampler import OtherAdapterSampler, PolicySampler
from localrl.sampling.protocol import Decoding, Prompt, complete
from tests.support.commands import localrl as command
from tests.support.grpo_runs import from_sft
from tests.support.models import perturb, reference_logprobs, tuned_policy
from tests.support.riddles import NUMBERS, question, write_recipe
from tests.support.servers import completion, mock_server

pytestmark = pytest.mark.slow

VERIFY = "harness.verify={by: adapter, max_tokens: 8}"
ANSWERS = ("yes", "no")


def build_undecided(folder):
    """The model answers at random, and as a verifier it prefers the wrong answer."""
    examples = [(question(number).prompt, answer) for number in NUMBERS for answer in ANSWERS]
    for number, pair, reasoning in product(NUMBERS, permutations(ANSWERS), (True, False)):
        duel = Question("duel", reasoning, [Action.final(answer) for answer in pair])
        examples.append(
            (duel.messages(question(number), {}, "", 500), duel.answer([9 * (one == "no") for one in pair]))
        )
    verifier = {"tasks": 32, "epochs": 6, "max_tokens": 8, "batch_size": 4, "accumulation": 1, "learning_rate": 3e-3}
    write_recipe(folder, examples, verifier=verifier, eval={"temperature": 1.0, "runs": 8})


def prefers_yes(path, body):
    last_line = json.loads(body)["messages"][-1]["content"].splitlines()[-1]
    return completion("A=0 B=9" if '"yes"' in last_line else "A=9 B=0")


@pytest.fixture(scope="module")
def recipe(built_once):
    return built_once("undecided", build_undecided) / "recipe.yaml"


@pytest.fixture(scope="module")
def distilled(recipe, tmp_path_factory):
    with mock_server(prefers_yes) as address:
        folder, teacher = (
            tmp_path_factory.mktemp("distilled"),
            f"verifier.teacher={{base_url: '{address}/v1', model: m}}",
        )
        return folder, localrl.run(recipe, [teacher, "eval.models=[base]"], folder)


def test_agreement_on_held_out_tasks_rises(distilled):
    folder, summary = distilled
    before, after = (summary["verifier"][name] for name in ("before", "after"))
    assert before["duels"] == after["duels"] == after["by_turn"]["1"]["duels"] >= 3
    assert after["pair_agreement"] == after["choice_agreement"] == 1 > before["pair_agreement"]
    assert after["score_error"] < before["score_error"]
    trained, tested = (
        {e.task.id for path in folder.glob(f"episodes/verifier-{name}-*") for e in read_episodes(path)}
        for name in ("train", "test")
    )
    assert tested and not trained & tested


def test_it_raises_success_and_is_charged_for(distilled, tmp_path):
    folder, summary = distilled
    run = shutil.copytree(folder, tmp_path / "run")
    result = command("run", run / "recipe.yaml", VERIFY, "eval.harnesses={bare: {verify: null}, own: {}}")
    assert "Agreement with the teacher" in result.stdout and "paired differences" in result.stdout
    again = json.loads((run / "summary.json").read_text())
    bare, own = again["comparison"]["cells"]
    assert again["verifier"] == summary["verifier"] and bare["pass"] == summary["comparison"]["cells"][0]["pass"]
    assert own["pass"]["1"]["success"] > 0.9 > 0.75 > bare["pass"]["1"]["success"] and own["tokens"] > bare["tokens"]
    assert again["eval"]["base"]["verifier_calls"] > 0
    with pytest.raises(InputError, match=r"verifier\.tasks"):
        localrl.run(run / "recipe.yaml", ["verifier.tasks=5"])


@pytest.mark.parametrize("other", ["model.lora_rank=4", "model.share_prefixes=false"])
def test_it_works_beside_any_policy(distilled, recipe, other):
    """The base's adapter is off. One of another rank cannot be swapped, so the verifier is loaded apart."""
    with Runtime(load_recipe(recipe, [VERIFY, other]), verifier=distilled[0] / "verifier/adapter") as runtime:
        score, _ = score_model(
            runtime, local_model(runtime, "base", None, runtime.recipe.eval), Experience(), runtime.recipe.eval
        )
        assert runtime.policy.adapter_is_on
    assert score["success"] == 1 and score["verifier_calls"] > score["unreadable"] == 0


@pytest.mark.parametrize("share", [True, False])
def test_two_adapters_and_none_take_turns_on_one_base(random_models, share):
    policy = tuned_policy(random_models["qwen3"], share)
    other = policy.weights()
    perturb(policy, seed=1, size=0.05)
    ids, decoding = list(range(5, 25)), Decoding(1.0, 6, frozenset())
    samplers = [OtherAdapterSampler(policy, other), PolicySampler(policy), OtherAdapterSampler(policy, None)]
    for sampler, within in zip(
        samplers, (policy.using(other), nullcontext(), policy.model.disable_adapter()), strict=True
    ):
        usual, greedy = complete(
            sampler, [Prompt(ids, 0), Prompt(ids, 0, decoding=Decoding(0.0, 2, frozenset()))], decoding
        )
        assert (len(usual.ids), len(greedy.ids)) == (6, 2)
        with within:
            assert usual.logprobs == pytest.approx(reference_logprobs(policy, ids, usual.ids).tolist(), abs=1e-4)
    assert all(parameter.requires_grad for parameter in policy.parameters().values())


def test_a_one_token_verifier_after_a_teacher_that_failed_at_first(recipe, tmp_path):
    teacher = [lambda path, body: completion("I cannot say.")]
    with mock_server(lambda path, body: teacher[0](path, body)) as address:
        overrides = [
            "verifier.reasoning=false",
            "eval=null",
            f"verifier.teacher={{base_url: '{address}/v1', model: m}}",
        ]
        with pytest.raises(RunError, match="I cannot say"):
            localrl.run(recipe, overrides, tmp_path)
        teacher[0] = prefers_yes
        with pytest.raises(RunError, match=r"Raise verifier\.temperature"):
            localrl.run(recipe, [*overrides, "verifier.temperature=1e-6"], tmp_path)
        after = localrl.run(recipe, overrides, tmp_path)["verifier"]["after"]
    assert (after["score_error"], after["pair_agreement"]) == (None, 1)


def test_one_is_added_to_a_finished_run_and_the_generator_is_unchanged(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in (*run.glob("episodes/*"), *run.glob("*/adapter/*"))}
    verifier = "verifier={tasks: 4, test_tasks: 2, candidates: 3, max_tokens: 10, learning_rate: 0.01}"
    summary = localrl.run(run / "recipe.yaml", [verifier, "eval.models=[grpo]"])
    assert summary["verifier"]["after"]["duels"] and "verifier" in summary["seconds"]
    assert before == {path: path.read_bytes() for path in before}


def test_one_is_trained_again_when_grpo_goes_on(tiny_recipe, tiny_run, tmp_path):
    verifier = "verifier={tasks: 4, test_tasks: 2, candidates: 3, max_tokens: 10, learning_rate: 0.01}"
    overrides, adapters = [*from_sft(tiny_run), verifier, "eval=null", "grpo.steps=2"], []
    for hours, steps in ((1e-9, 1), (1, 2)):
        assert localrl.run(tiny_recipe, [*overrides, f"grpo.max_hours={hours}"], tmp_path)["grpo"]["steps"] == steps
        adapters.append((tmp_path / "verifier/adapter/adapter_model.safetensors").read_bytes())
    assert adapters[0] != adapters[1]
