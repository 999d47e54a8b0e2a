"""Samples from a GGUF file through llama.cpp, one prompt after another."""

from collections.abc import Sequence

from localrl.models.gguf import GgufModel
from localrl.sampling.decode import Decoder, draw
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler


class LlamaCppSampler(Sampler):
    def __init__(self, model: GgufModel) -> None:
        self._model = model

    def advance(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        return [self._sample(prompt, decoding) for prompt in prompts]

    def _sample(self, prompt: Prompt, decoding: Decoding) -> Sample:
        drawing = Decoder(prompt)
        while not drawing.ended:
            ids = prompt.ids + drawing.sample.ids
            draw([drawing], self._model.logits(ids, [len(ids) - 1]), decoding)
        return drawing.sample
