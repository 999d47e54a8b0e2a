"""A local model as the agent. Its turns keep the very ids that were sampled."""

from collections.abc import Sequence
from dataclasses import replace

from localrl.chat.format import ChatFormat
from localrl.recipe.schema import Recipe
from localrl.records import Episode, Tokens
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler


class ModelAgent:
    def __init__(self, sampler: Sampler, chat: ChatFormat, recipe: Recipe, temperature: float) -> None:
        self.continuous = sampler.continuous
        self._sampler = sampler
        self._chat, self._aside = chat, chat.without_thinking()
        self._decoding = Decoding(temperature, recipe.agent.max_reply_tokens, chat.stop_ids)
        self._max_length = recipe.model.max_length
        self._prompts: dict[CompletionRequest, Prompt] = {}

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Completion | CompletionError | None]:
        self._prompts = {request: self._prompts.get(request) or self._prompt(request) for request in requests}
        fitting = [prompt for prompt in self._prompts.values() if self._fits(prompt)]
        samples = dict(zip(fitting, self._sampler.advance(fitting, self._decoding) if fitting else [], strict=True))
        return [
            self._read(request, prompt, samples[prompt]) if prompt in samples else CompletionError("out_of_context")
            for request, prompt in self._prompts.items()
        ]

    def _prompt(self, request: CompletionRequest) -> Prompt:
        usual, chat = self._decoding, self._aside if request.max_tokens else self._chat
        temperature = usual.temperature if request.temperature is None else request.temperature
        own = Decoding(temperature, request.max_tokens or usual.max_tokens, usual.stop_ids)
        return Prompt(
            chat.prompt(request.messages, request.tools),
            request.seed,
            request.episode,
            None if own == usual else own,
            request.role,
        )

    def _fits(self, prompt: Prompt) -> bool:
        return len(prompt.ids) + (prompt.decoding or self._decoding).max_tokens <= self._max_length

    def _read(self, request: CompletionRequest, prompt: Prompt, sample: Sample | None) -> Completion | None:
        if sample is None:
            return None
        chat, before = (self._aside, []) if request.max_tokens else (self._chat, _last_sequence(request.episode))
        tokens = Tokens.after(before, prompt.ids, sample.ids)
        tokens.text = chat.tokenizer.decode(sample.ids, skip_special_tokens=True)
        return Completion(
            chat.parse(sample.ids, request.tools),
            cut_off=sample.ids[-1] not in self._decoding.stop_ids,
            tokens=replace(tokens, logprobs=sample.logprobs, versions=sample.versions),
        )


def _last_sequence(episode: Episode) -> list[int]:
    ids: list[int] = []
    for tokens in episode.tokens():
        ids[tokens.kept :] = tokens.added + tokens.reply
    return ids
