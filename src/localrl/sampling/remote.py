"""Samples from a vLLM server on another GPU or machine. Tested only against a mock with vLLM's schema."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

import httpx

from localrl.errors import InputError, RunError
from localrl.files import remove, staged
from localrl.models.policy import Policy
from localrl.recipe.endpoints import ServerSettings, key_in
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler

_POLL_SECONDS = 0.02
_LONGEST_PAUSE = 10.0
_TRANSIENT = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class _Adapter:
    name: str
    """It is new for each version, and so is its folder, as the server's prefix cache goes by them."""
    version: int | None


class _Unavailable(Exception):
    """The server may be restarting or overloaded."""


class RemoteSampler(Sampler):
    """Samples over HTTP from a vLLM server, which loads each version of the adapter from a shared folder."""

    continuous = True

    def __init__(self, policy: Policy, settings: ServerSettings, version: int | None = None) -> None:
        key = self._key = key_in(settings.api_key_env, "grpo.server.api_key_env") if settings.api_key_env else None
        self._policy = policy
        self._settings = settings
        self._client = httpx.Client(
            base_url=settings.base_url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=settings.timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=settings.may_use_proxy,
        )
        self._closed = threading.Event()
        self._loading = threading.Lock()
        self._requests: dict[Prompt, tuple[_Adapter, Future[Sample]]] = {}
        self._saved: list[_Adapter] = []
        self._loaded: set[_Adapter] = set()
        self.follow(version)

    def follow(self, version: int | None) -> None:
        """The trainer's thread may call it while another is sampling."""
        adapter = _Adapter(f"localrl-{secrets.token_hex(8)}", version)
        with staged(Path(self._settings.folder, adapter.name)) as folder:
            self._policy.save(folder)
        self._saved.append(adapter)

    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample | None]:
        *older, newest = self._saved
        for prompt in (prompt for prompt in prompts if prompt not in self._requests):
            future = _in_a_thread(partial(self._sample, newest, prompt, prompt.decoding or decoding))
            self._requests[prompt] = newest, future
        for adapter in set(older) - {adapter for adapter, _ in self._requests.values()}:
            self._discard(adapter)
        done, _ = wait([self._requests[prompt][1] for prompt in prompts], _POLL_SECONDS, FIRST_COMPLETED)
        return [self._requests.pop(p)[1].result() if self._requests[p][1] in done else None for p in prompts]

    def close(self) -> None:
        self._closed.set()
        for adapter in list(self._saved):
            self._discard(adapter)
        self._client.close()

    def _sample(self, adapter: _Adapter, prompt: Prompt, decoding: Decoding) -> Sample:
        """A request has its seed, so a retry changes nothing. The patience counts from the first failure."""
        from tenacity import Retrying, retry_if_exception_type, sleep_using_event, wait_exponential

        patience = self._settings.patience
        deadline = cache(lambda: time.monotonic() + patience)
        retrying = Retrying(
            retry=retry_if_exception_type(_Unavailable),
            stop=lambda _: deadline() <= time.monotonic() or self._closed.is_set(),
            wait=wait_exponential(0.1, _LONGEST_PAUSE),
            sleep=sleep_using_event(self._closed),
            reraise=True,
        )
        try:
            response = retrying(self._complete, adapter, completion_request(adapter.name, prompt, decoding))
        except _Unavailable as problem:
            raise RunError(
                f"{self._settings.base_url} has failed for {patience:g} seconds (grpo.server.patience): {problem} "
                "Once it is back, the run resumes."
            ) from None
        return _read(response, prompt, decoding, adapter.version)

    def _complete(self, adapter: _Adapter, request: dict[str, Any]) -> httpx.Response:
        folder = PurePosixPath(self._settings.folder_there or self._settings.folder, adapter.name)
        with self._loading:
            if adapter not in self._loaded and not self._closed.is_set():
                self._post(
                    "load_lora_adapter", {"lora_name": adapter.name, "lora_path": str(folder), "load_inplace": True}
                )
                self._loaded.add(adapter)
        return self._post("completions", request)

    def _discard(self, adapter: _Adapter) -> None:
        self._saved.remove(adapter)
        self._loaded.discard(adapter)
        with suppress(httpx.HTTPError):
            self._client.post("unload_lora_adapter", json={"lora_name": adapter.name}, timeout=_LONGEST_PAUSE)
        remove(Path(self._settings.folder, adapter.name))

    def _post(self, route: str, body: dict[str, Any]) -> httpx.Response:
        try:
            response = self._client.post(route, json=body)
        except httpx.TransportError as error:
            raise _Unavailable(f"{type(error).__name__}: {error}.") from None
        text = response.text.replace(self._key, "***") if self._key else response.text
        said = f"It answered {route} with {response.status_code}: {' '.join(text[:300].split())}"
        if response.status_code in (401, 403):
            raise InputError(f"{self._settings.base_url} refused the key. Check grpo.server.api_key_env.")
        if forgotten := response.status_code == 404 and route == "completions":  # It has restarted.
            self._loaded = {adapter for adapter in list(self._loaded) if adapter.name != body["model"]}
        if forgotten or response.status_code in _TRANSIENT:
            raise _Unavailable(said)
        if not response.is_success:
            advice = _LOADING_ADVICE if route == "load_lora_adapter" else "Check its --max-model-len."
            raise RunError(f"{self._settings.base_url}: {said} {advice}")
        return response


_LOADING_ADVICE = (
    "Start it with --enable-lora, --max-loras 2, a large enough --max-lora-rank and "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and check that it sees grpo.server.folder."
)


def _in_a_thread(work: Callable[[], Sample]) -> Future[Sample]:
    """A daemon thread. With a thread pool, Ctrl-C would have to wait until the server had answered."""
    future: Future[Sample] = Future()

    def finish() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=finish, daemon=True).start()
    return future


def completion_request(model: str, prompt: Prompt, decoding: Decoding) -> dict[str, Any]:
    """Every setting is given, or the server would take the model's own defaults."""
    return {
        "model": model,
        "prompt": prompt.ids,
        "seed": prompt.seed,
        "max_tokens": decoding.max_tokens,
        "temperature": decoding.temperature,
        "top_p": 1.0,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop_token_ids": sorted(decoding.stop_ids),
        "ignore_eos": True,  # Only our own stop tokens end a reply.
        "logprobs": 0,
        "return_token_ids": True,
    }


def _read(response: httpx.Response, prompt: Prompt, decoding: Decoding, version: int | None) -> Sample:
    try:
        (choice,) = response.json()["choices"]
        ids, logprobs = list(map(int, choice["token_ids"])), list(map(float, choice["logprobs"]["token_logprobs"]))
        is_ours = choice["prompt_token_ids"] == prompt.ids
    except (ValueError, KeyError, TypeError):
        raise RunError(f"{response.url} did not answer with token ids and log-probs. Is it vLLM?") from None
    if not is_ours or not ids or len(ids) != len(logprobs):
        raise RunError(f"{response.url} answered another prompt than it was given, or left tokens out.")
    if ids[-1] not in decoding.stop_ids and len(ids) < decoding.max_tokens:
        raise RunError(f"{response.url} cut a reply short. Its --max-model-len must be at least model.max_length.")
    return Sample(ids, logprobs, [] if version is None else [version] * len(ids))
