"""A local model as the agent. Its turns keep the very ids that were sampled."""

from collections.abc import Sequence
from dataclasses import replace

from localrl.chat.format import ChatFormat
from localrl.recipe.schema import Recipe
from localrl.records import Episode, Tokens
from localrl.rollout.loop import Ask, NoReply, Reply
from localrl.sampling.protocol import Decoding, Prompt, Sample, Sampler


class ModelAgent:
    def __init__(
        self, sampler: Sampler, chat: ChatFormat, recipe: Recipe, temperature: float, version: int | None = None
    ) -> None:
        self._sampler = sampler
        self._chat = chat
        self._version = version
        self._decoding = Decoding(temperature, recipe.agent.max_reply_tokens, chat.stop_ids)
        self._longest_prompt = recipe.model.max_length - recipe.agent.max_reply_tokens

    def reply(self, asks: Sequence[Ask]) -> list[Reply | NoReply]:
        prompts = [Prompt(self._chat.prompt(ask.messages, ask.tools), ask.seed) for ask in asks]
        fitting = [prompt for prompt in prompts if len(prompt.ids) <= self._longest_prompt]
        samples = iter(self._sampler.sample(fitting, self._decoding) if fitting else [])
        replies: list[Reply | NoReply] = []
        for ask, prompt in zip(asks, prompts, strict=True):
            if len(prompt.ids) > self._longest_prompt:
                replies.append(NoReply("out_of_context"))
            elif sample := next(samples, None):
                replies.append(self._read(ask, prompt, sample))
            else:
                break
        return replies

    def _read(self, ask: Ask, prompt: Prompt, sample: Sample) -> Reply:
        tokens = Tokens.after(_last_sequence(ask.episode), prompt.ids, sample.ids)
        return Reply(
            self._chat.parse(sample.ids, ask.tools),
            cut_off=sample.ids[-1] not in self._decoding.stop_ids,
            tokens=replace(tokens, logprobs=sample.logprobs, policy_version=self._version),
        )


def _last_sequence(episode: Episode) -> list[int]:
    ids: list[int] = []
    for tokens in episode.tokens():
        ids[tokens.kept :] = tokens.added + tokens.reply
    return ids
