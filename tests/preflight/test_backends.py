"""Unsloth on its CPU back end, always in a process of its own. vLLM needs a GPU, so a stand-in takes our calls."""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import localrl
from localrl.errors import CheckError
from localrl.isolation import isolated
from localrl.models.unsloth import VllmEngine
from localrl.preflight import backends
from localrl.preflight.sharing import choose_paths
from localrl.recipe.loading import load_recipe
from localrl.sampling.plain import PlainSampler
from localrl.sampling.policy_sampler import PolicySampler
from localrl.sampling.protocol import Decoding, Prompt
from localrl.train import sft
from scripts import check_signatures
from tests.support.commands import in_new_process
from tests.support.commands import localrl as command
from tests.support.grpo_runs import from_sft, grpo_steps
from tests.support.models import reference_logprobs, tuned_policy

PROBE = list(range(10, 35))
SFT_ALONE = ["grpo=null", "eval=null", "env=null", "sft={data: someone/conversations}"]
needs_unsloth = pytest.mark.skipif(not find_spec("unsloth"), reason="Unsloth is not installed")


class StandIn:
    """What Unsloth adds to a model, over a second copy of it. A request holds the weights of its moment."""

    def __init__(self, policy, folder, fault=""):
        self.policy, self.twin, self.fault = policy, tuned_policy(folder, precision=policy.settings.precision), fault
        self.vllm_engine, self.asleep, self.requests = self, False, []
        policy.engine = VllmEngine(self)
        policy.decoder.register_forward_pre_hook(self.require_room)

    def require_room(self, decoder, inputs):
        assert self.asleep or not decoder.training

    def sleep(self, level):
        assert not self.asleep
        self.asleep = True

    def load_lora(self, folder, load_tensors):
        self.requests.append(self.policy.weights())
        for parameter in self.policy.parameters().values() if self.fault == "aliased" else ():
            parameter.data.mul_(2)
        return self.requests[0 if self.fault == "stale" else -1]

    def fast_generate(self, prompts, sampling, lora_request, use_tqdm):
        self.asleep = False
        base = {name: 0 * weight for name, weight in self.policy.weights().items()}
        weights = base if lora_request is None or self.fault == "ignored" else lora_request
        scale = {"doubled": 2, "halved": 0.5}.get(self.fault, 1)
        self.twin.set_weights({name: w * scale if ".lora_B" in name else w for name, w in weights.items()})
        return [self.answer(prompt["prompt_token_ids"], how) for prompt, how in zip(prompts, sampling, strict=True)]

    def answer(self, ids, how):
        temperature = 1.0 if self.fault == "raw" else how.temperature
        decoding = Decoding(temperature, how.max_tokens, frozenset(how.stop_token_ids))
        (sample,) = PlainSampler(self.twin).advance([Prompt(ids, how.seed)], decoding)
        steps = [{i: SimpleNamespace(logprob=p)} for i, p in zip(sample.ids, sample.logprobs, strict=True)]
        ids = ids[1:] if self.fault == "cut" else ids
        return SimpleNamespace(
            prompt_token_ids=ids, outputs=[SimpleNamespace(token_ids=tuple(sample.ids), logprobs=steps)]
        )


@pytest.fixture
def served(random_models, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(SamplingParams=SimpleNamespace))

    def serve(fault="", precision="float32"):
        policy = tuned_policy(random_models["llama"], precision=precision)
        return policy, StandIn(policy, random_models["llama"], fault)

    return serve


def test_the_engine_gets_one_request_a_phase_none_for_the_base_and_sleeps_through_training(served):
    policy, engine = served()
    choose_paths(policy, PROBE)
    assert (policy.sampler, policy.shares_prefixes) == ("vllm", True)

    def agrees(sampler):
        (sample,) = sampler.advance([Prompt(PROBE, 0)], Decoding(1.0, 4, frozenset()))
        return sample.logprobs == pytest.approx(reference_logprobs(policy, PROBE, sample.ids).tolist(), abs=1e-4)

    before, sampler = len(engine.requests), PolicySampler(policy)
    assert agrees(sampler) and agrees(sampler)
    with policy.model.disable_adapter():
        assert agrees(PolicySampler(policy))
    assert len(engine.requests) == before + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "precision", "cause"),
    [
        ("ignored", "float32", "the sampler"),
        ("stale", "float32", "does not follow the adapter"),
        ("stale", "bfloat16", "does not follow the adapter"),
        ("doubled", "bfloat16", "2 times its strength"),
        ("halved", "bfloat16", "the adapter"),
        ("aliased", "float32", "alters the adapter"),
        ("raw", "float32", "off by"),
        ("cut", "float32", "other prompts"),
    ],
)
def test_the_start_up_check_catches_each_silent_fault_of_an_engine(served, fault, precision, cause):
    with pytest.raises(localrl.RunError, match=cause):
        choose_paths(served(fault, precision)[0], PROBE)


def test_the_trial_catches_a_trainer_that_shifts_the_labels_again(apprentice, monkeypatch):
    from localrl.preflight.trial import trial

    settings = load_recipe("quickstart", [f"model.name={apprentice}", "model.precision=float32"]).model
    trial(settings, "transformers", longest=True)
    collate = sft.collate
    monkeypatch.setattr(sft, "collate", lambda *a: (b := collate(*a)) | {"shift_labels": b["labels"].roll(-1)})
    with pytest.raises(localrl.RunError, match="Its SFT loss is"):
        trial(settings, "transformers", longest=False)


@pytest.mark.parametrize(
    ("architecture", "overrides", "expected"),
    [
        ("qwen3", [], "transformers"),
        ("qwen3", ["grpo=null", "eval=null"], "transformers"),
        ("qwen3", SFT_ALONE, "unsloth"),
        ("qwen3", ["model.backend=vllm"], "vllm"),
        ("qwen3_5_text", SFT_ALONE, "transformers"),
    ],
)
def test_on_a_gpu_auto_leaves_our_own_sampler_only_for_sft_alone(
    random_models, monkeypatch, architecture, overrides, expected
):
    monkeypatch.setattr(backends, "pick_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(backends, "absence", lambda *arguments: None)
    monkeypatch.setattr(backends, "isolated", lambda *arguments, **options: None)
    recipe = load_recipe("quickstart", [f"model.name={random_models[architecture]}", *overrides])
    assert backends.choose_backend(recipe) == expected


def test_auto_falls_back_from_a_back_end_that_fails_and_says_why(tiny_recipe, monkeypatch, capsys):
    monkeypatch.setattr(backends, "_default", lambda recipe: "vllm")
    assert backends.choose_backend(load_recipe(tiny_recipe)) == "transformers"
    cause = "needs a GPU" if find_spec("unsloth") else "No module named 'unsloth'"
    assert cause in capsys.readouterr().err


def test_a_large_model_is_not_trained_on_the_cpu_because_torch_cannot_see_the_gpu(random_models, tmp_path, monkeypatch):
    small = load_recipe("quickstart", [f"model.name={random_models['qwen3']}"]).model
    shutil.copytree(small.name, large := tmp_path / "large")
    config = json.loads((large / "config.json").read_text()) | {"hidden_size": 8192, "intermediate_size": 32768}
    (large / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("The driver is too old. Please update it.")))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    overrides = [f"model.name={large}", "model.max_length=512", "export=null"]
    with pytest.raises(localrl.RunError, match=r"CUDA 13.0.*driver is too old.*CUDA_VISIBLE_DEVICES"):
        localrl.run("quickstart", overrides, tmp_path / "run")
    assert not (tmp_path / "run/episodes").exists()
    backends.require_gpu_if_large(small)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    backends.require_gpu_if_large(small.model_copy(update={"name": str(large)}))


def test_a_back_end_that_cannot_be_there_is_refused_before_any_work(tiny_recipe, tmp_path):
    result = command("run", tiny_recipe, "model.backend=vllm", "--out", tmp_path)
    assert result.exit_code == 2
    assert "needs a GPU" in result.stderr
    assert not (tmp_path / "episodes").exists()


@needs_unsloth
def test_unsloth_continues_an_adapter_as_transformers_does(tiny_recipe, tiny_run, tmp_path):
    overrides = [*from_sft(tiny_run), "model.backend=unsloth", "grpo.steps=2", "eval.models=[start]"]
    result = in_new_process("run", tiny_recipe, *overrides, "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "the unsloth back end" in result.stderr
    assert "not shared" not in result.stderr
    assert all(step["sampler_gap"] < 1e-4 and step["grad_norm"] > 0 for step in grpo_steps(tmp_path))
    ours, theirs = (json.loads((run / "summary.json").read_text())["eval"] for run in (tiny_run, tmp_path))
    assert theirs["start"]["harness_calls"] == pytest.approx(ours["sft"]["harness_calls"], abs=0.5)


def test_a_process_that_crashes_hangs_or_raises_is_explained():
    with pytest.raises(localrl.RunError, match="status -6"):
        isolated(exec, "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()", quiet=True)
    with pytest.raises(localrl.RunError, match="had not ended"):
        isolated(exec, "while True: pass", minutes=0.01)
    with pytest.raises(localrl.RunError, match="ZeroDivisionError") as raised:
        isolated(divmod, 1, 0, quiet=True)
    assert "Traceback" in Path(str(raised.value).rpartition(" ")[2]).read_text()
    with pytest.raises(CheckError) as raised:
        isolated(exec, "import localrl; raise localrl.CheckError('no', {'builds': 1})")
    assert raised.value.result == {"builds": 1}


@pytest.mark.slow
def test_the_signature_check_sees_what_would_break():
    ours, sources = check_signatures.our_source(), check_signatures.pinned_sources()
    for good, bad in (("load_tensors=", "tensors="), ("ignore_eos", "no_eos"), ("_keep_padding_mask", "_keep_mask")):
        ours = ours.replace(good, bad)
    assert list(check_signatures.problems(ours, sources)) == [
        "load_lora takes no tensors",
        "SamplingParams takes no no_eos",
        "neither library knows _unsloth_keep_mask",
    ]
