"""A local model as the agent."""

from collections.abc import Sequence
from dataclasses import replace

from localrl.chat.format import ChatFormat, RenderError
from localrl.recipe.model import AgentSettings
from localrl.records import Episode, Tokens
from localrl.rollout.requests import Completion, CompletionError, CompletionRequest, Polled
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler


class ModelAgent:
    """An agent that samples from a local model. Its completions keep the exact token ids, for training."""

    def __init__(
        self, sampler: Sampler, chat: ChatFormat, settings: AgentSettings, max_length: int, temperature: float
    ) -> None:
        self.continuous = sampler.continuous
        self._sampler = sampler
        self._chat, self._unthinking = chat, chat.without_thinking()
        self._decoding = Decoding(temperature, settings.max_reply_tokens, chat.stop_ids)
        self._max_length = max_length
        self._prompts: dict[CompletionRequest, Prompt | CompletionError] = {}

    def reply(self, requests: Sequence[CompletionRequest]) -> list[Polled]:
        self._prompts = {request: self._prompts.get(request) or self._prepared(request) for request in requests}
        in_context = [prompt for prompt in self._prompts.values() if isinstance(prompt, Prompt)]
        sampled = self._sampler.advance(in_context, self._decoding) if in_context else []
        samples = dict(zip(in_context, sampled, strict=True))
        return [
            self._read(request, prompt, samples[prompt]) if isinstance(prompt, Prompt) else prompt
            for request, prompt in self._prompts.items()
        ]

    def _prepared(self, request: CompletionRequest) -> Prompt | CompletionError:
        try:
            prompt = self._prompt(request)
        except RenderError as error:
            return self._unrendered(error)
        return prompt if self._fits(prompt) else CompletionError("out_of_context")

    def _unrendered(self, error: RenderError) -> CompletionError:
        """One odd request of the user's own agent must not end the run."""
        return CompletionError("failed", str(error))

    def _prompt(self, request: CompletionRequest) -> Prompt:
        usual, chat = self._decoding, self._unthinking if request.max_tokens else self._chat
        temperature = usual.temperature if request.temperature is None else request.temperature
        own = Decoding(temperature, request.max_tokens or usual.max_tokens, usual.stop_ids)
        ids = chat.prompt(request.messages, request.tools)
        return Prompt(ids, request.seed, request.episode, None if own == usual else own, request.role)

    def _fits(self, prompt: Prompt) -> bool:
        return len(prompt.ids) + (prompt.decoding or self._decoding).max_tokens <= self._max_length

    def _read(self, request: CompletionRequest, prompt: Prompt, sample: Sample | None) -> Completion | None:
        if sample is None:
            return None
        chat, before = (self._unthinking, []) if request.max_tokens else (self._chat, last_sequence(request.episode))
        tokens = Tokens.after(before, prompt.ids, sample.ids)
        # Rewards read the text without special tokens. Parsing needs them, as they can mark thoughts and calls.
        tokens.text = chat.tokenizer.decode(sample.ids, skip_special_tokens=True)
        return Completion(
            chat.parse(sample.ids, request.tools),
            cut_off=sample.ids[-1] not in self._decoding.stop_ids,
            tokens=replace(tokens, logprobs=sample.logprobs, versions=sample.versions),
        )


def last_sequence(episode: Episode) -> list[int]:
    ids: list[int] = []
    for tokens in episode.tokens():
        ids[tokens.kept :] = tokens.added + tokens.reply
    return ids
