"""Sampling over HTTP."""

import threading
import time
from contextlib import closing

import pytest

import localrl
from localrl.export.ollama.server import free_port
from localrl.preflight.agreement import require_sampler
from localrl.recipe.endpoints import ServerSettings
from localrl.recipe.loading import load_recipe
from localrl.sampling.protocol import Decoding, Prompt, complete
from localrl.sampling.remote import RemoteSampler
from tests.support.grpo_runs import from_sft, grpo_steps
from tests.support.models import perturb, reference_logprobs, tuned_policy
from tests.support.servers import mock_server
from tests.support.vllm_server import VllmServer

pytestmark = pytest.mark.slow

PROBE, DECODING = list(range(10, 35)), Decoding(0.8, 4, frozenset())


@pytest.fixture
def parts(random_models, tmp_path):
    policy = tuned_policy(random_models["llama"])

    def settings(address, **changes):
        return ServerSettings(base_url=f"{address}/v1", folder=str(tmp_path), **changes)

    return policy, VllmServer(policy.settings), settings


def require_agreement(sampler, policy, version):
    (sample,) = complete(sampler, [Prompt(PROBE, 1)], DECODING)
    assert sample.logprobs == pytest.approx(reference_logprobs(policy, PROBE, sample.ids, 0.8).tolist(), abs=1e-4)
    assert sample.versions == [version] * 4


def test_each_version_has_a_new_path_and_old_ones_go(parts, tmp_path):
    policy, server, settings = parts
    with mock_server(server) as address, closing(RemoteSampler(policy, settings(address), 0)) as sampler:
        for version in (1, 2, 3):
            perturb(policy, version)
            sampler.follow(version)
            require_agreement(sampler, policy, version)
        assert (len(set(server.paths)), len(server.adapters), len(list(tmp_path.iterdir()))) == (3, 1, 1)
    assert not server.adapters and not list(tmp_path.iterdir())


def test_errors_a_time_out_and_a_restart_change_nothing(parts):
    policy, server, settings = parts
    port = free_port()
    with closing(RemoteSampler(policy, settings(f"http://127.0.0.1:{port}", timeout=2), 0)) as sampler:
        server.faults = [lambda: (503, {}), lambda: (500, b"<html>"), lambda: time.sleep(2.5) or (500, {})]
        with mock_server(server, port):
            require_agreement(sampler, policy, 0)
        assert not server.faults
        server.adapters.clear()
        done = threading.Event()

        def come_back():
            time.sleep(0.5)
            with mock_server(server, port):
                done.wait()

        threading.Thread(target=come_back, daemon=True).start()
        require_agreement(sampler, policy, 0)
        done.set()


SHORT = {"token_ids": [5], "prompt_token_ids": PROBE, "logprobs": {"token_logprobs": [-1]}}


@pytest.mark.parametrize(
    ("answer", "error", "cause"),
    [
        ((503, {"error": "busy"}), localrl.RunError, "has failed for 0 seconds.*503.*busy.*the run resumes"),
        ((400, {"error": "too long"}), localrl.RunError, "400.*too long.*max-model-len"),
        ((401, {}), localrl.InputError, "refused the key"),
        ((200, {"choices": [{"text": "Hi"}]}), localrl.RunError, "Is it vLLM"),
        ((200, {"choices": [SHORT]}), localrl.RunError, "cut a reply short"),
        ((200, {"choices": [SHORT | {"prompt_token_ids": [1]}]}), localrl.RunError, "another prompt"),
    ],
)
def test_a_server_that_cannot_serve_is_explained(parts, answer, error, cause):
    policy, server, settings = parts
    server.faults = [lambda: answer]
    with mock_server(server) as address, closing(RemoteSampler(policy, settings(address, patience=0))) as sampler:  # noqa: SIM117
        with pytest.raises(error, match=cause):
            complete(sampler, [Prompt(PROBE, 1)], DECODING)


def test_the_start_up_check_catches_raw_logprobs_and_a_folder_that_is_not_shared(parts):
    policy, server, settings = parts
    with mock_server(server) as address:
        with pytest.raises(localrl.RunError, match=r"No adapter found.*grpo\.server\.folder"):
            require_sampler(policy, PROBE, settings(address, folder_there="/nowhere"))
        server.temperature = 1.0
        with pytest.raises(localrl.RunError, match="processed_logprobs"):
            require_sampler(policy, PROBE, settings(address))


def test_a_run_samples_there_while_it_trains_here(tiny_recipe, tiny_run, tmp_path):
    overrides = [*from_sft(tiny_run), "eval=null", "grpo.steps=3", "grpo.tasks_per_step=2", "grpo.asynchronous={}"]
    server = VllmServer(load_recipe(tiny_recipe, overrides).model)
    with mock_server(server) as address:
        localrl.run(
            tiny_recipe, [*overrides, f"grpo.server={{base_url: '{address}/v1', folder: {tmp_path}}}"], tmp_path / "run"
        )
    first, *later = grpo_steps(tmp_path / "run")
    assert first["sampler_gap"] < 1e-4
    assert len(later) == 2 and any(step["lag"] for step in later)
    assert not server.adapters
