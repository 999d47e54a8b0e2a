"""Samples from a GGUF file through llama.cpp, one prompt after another."""

from collections.abc import Sequence

from localrl.models.gguf import GgufModel
from localrl.sampling.decode import Decoder, decode_step
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler


class LlamaCppSampler(Sampler):
    """Samples from a GGUF model."""

    def __init__(self, model: GgufModel) -> None:
        self._model = model

    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        return [self._sample(prompt, decoding) for prompt in prompts]

    def _sample(self, prompt: Prompt, decoding: Decoding) -> Sample:
        decoder = Decoder(prompt)
        while not decoder.ended:
            ids = prompt.ids + decoder.sample.ids
            decode_step([decoder], self._model.logits(ids, [len(ids) - 1]), decoding)
        return decoder.sample
