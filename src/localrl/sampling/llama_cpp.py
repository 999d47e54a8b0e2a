"""Samples from a GGUF file through llama.cpp, one prompt after another."""

from collections.abc import Sequence

from localrl.models.gguf import GgufModel
from localrl.sampling.drawing import Replies
from localrl.sampling.protocol import Decoding, Prompt, Sample


class LlamaCppSampler:
    def __init__(self, model: GgufModel) -> None:
        self._model = model

    def sample(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[Sample]:
        return [self._sample(prompt, decoding) for prompt in prompts]

    def _sample(self, prompt: Prompt, decoding: Decoding) -> Sample:
        replies = Replies([prompt], decoding)
        while replies.live:
            ids = prompt.ids + replies.samples[0].ids
            replies.extend(self._model.logits(ids, [len(ids) - 1]))
        return replies.samples[0]
