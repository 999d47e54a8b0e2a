"""Samples from a GGUF file through llama.cpp."""

from collections.abc import Sequence
from pathlib import Path

from llama_cpp import Llama

from localrl.sampling.protocol import Decoding, Prompt, Sample


class LlamaCppSampler:
    def __init__(self, path: Path, max_length: int) -> None:
        self._model = Llama(str(path), n_ctx=max_length, verbose=False)

    def sample(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        return [self._sample(prompt, decoding) for prompt in prompts]

    def close(self) -> None:
        self._model.close()

    def _sample(self, prompt: Prompt, decoding: Decoding) -> Sample:
        self._model.set_seed(prompt.seed % 2**31)
        unfiltered = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}
        ids = []
        for token in self._model.generate(prompt.ids, temp=decoding.temperature, **unfiltered):
            ids.append(int(token))
            if token in decoding.stop_ids or len(ids) >= decoding.max_tokens:
                break
        return Sample(ids)
