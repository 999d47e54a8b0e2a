"""Samples through the vLLM engine that shares the policy's weights. Not yet run on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch

from localrl.errors import RunError
from localrl.models.policy import Policy
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler


class VllmSampler(Sampler):
    """Samples with the vLLM engine in this process."""

    def __init__(self, policy: Policy, version: int | None = None) -> None:
        """It keeps one request for all turns, as a new one would lose the prefix cache."""
        assert policy.engine
        self._engine = policy.engine
        self._version = version
        self._request = self._engine.adapter_request() if policy.adapter_is_on else None

    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        inputs = [{"prompt_token_ids": prompt.ids} for prompt in prompts]
        sampling = [_sampling(prompt, prompt.decoding or decoding) for prompt in prompts]
        try:
            outputs = self._engine.generate(inputs, sampling, self._request)
        except torch.OutOfMemoryError:  # No retry: the failed requests stay scheduled, and would be answered first.
            raise RunError(
                "vLLM ran out of memory. Close other programs that use the GPU, or set model.backend=transformers, "
                "and the run resumes."
            ) from None
        if [list(output.prompt_token_ids) for output in outputs] != [prompt.ids for prompt in prompts]:
            raise RunError("vLLM answered other prompts than it was given. Resume with model.backend=transformers.")
        return [_read(output.outputs[0], self._version) for output in outputs]


def _sampling(prompt: Prompt, decoding: Decoding) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        temperature=decoding.temperature,
        top_p=1.0,
        top_k=0,
        max_tokens=decoding.max_tokens,
        seed=prompt.seed,
        stop_token_ids=sorted(decoding.stop_ids),
        ignore_eos=True,  # Only our own stop tokens end a reply.
        logprobs=0,  # The sampled token's alone. Unsloth's engine allows no more.
        detokenize=False,
    )


def _read(completion: Any, version: int | None) -> Sample:
    ids = list(completion.token_ids)
    logprobs = [step[token].logprob for token, step in zip(ids, completion.logprobs, strict=True)]
    return Sample(ids, logprobs, [] if version is None else [version] * len(ids))
