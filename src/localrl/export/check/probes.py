"""The prompts and replies on which builds are compared with the trained model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from localrl.chat.format import ChatFormat, RenderError
from localrl.data.conversations import Conversation
from localrl.models.precision import pick_device
from localrl.records import Message, Tool

_MOST_PLACES = 512
_MOST_PROMPTS = 16


@dataclass(frozen=True)
class ProbePrompt:
    """A conversation, with the text and the ids that training made of it."""

    messages: list[Message]
    tools: list[Tool]
    thinking: bool
    text: str
    ids: list[int]

    @classmethod
    def of(cls, chat: ChatFormat, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool) -> "ProbePrompt":
        text = chat.render(messages, tools, thinking, prompt=True)
        return cls(list(messages), list(tools), thinking, text, chat.encode(text))


@dataclass(frozen=True)
class Probes:
    prompts: list[ProbePrompt]
    rows: list[list[int]]
    places: list[list[int]]
    """For each row, positions whose next token is the assistant's."""

    @torch.no_grad()
    def logits(self, model: Any) -> torch.Tensor:
        """[places, vocabulary], from a transformers model. It is called once, and its head sees only those places."""
        width = max(map(len, self.rows))
        ids = torch.tensor([row + [0] * (width - len(row)) for row in self.rows], device=pick_device())
        flat = [number * width + place for number, places in enumerate(self.places) for place in places]
        head = model.get_output_embeddings()
        hook = head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[flat][None], prepend=True)
        try:
            logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits[0]
        finally:
            hook.remove()
        return logits.float().cpu()


def choose_probes(
    conversations: Iterable[Conversation], chat: ChatFormat, budget: int, max_length: int
) -> Probes | None:
    """The leading turns of the leading conversations, as padded rows of `budget` tokens in all, or one longer turn."""
    prompts: list[ProbePrompt] = []
    rows: list[list[int]] = []
    places: list[list[int]] = []
    for conversation in conversations:
        taken: list[ProbePrompt] = []
        for prompt, reply in _turns(conversation, chat, min(max_length, max(budget // 2, 1)), max_length):
            continues = bool(taken) and prompt.ids[: len(rows[-1])] == rows[-1]
            width = max([len(prompt.ids) + len(reply), *map(len, rows)])
            if rows and (len(rows) + (not continues)) * width > budget:
                break
            if not continues:
                rows.append([])
                places.append([])
            rows[-1] = prompt.ids + reply
            places[-1] += range(len(prompt.ids) - 1, len(rows[-1]) - 1)
            taken.append(prompt)
        prompts += taken[:1] + taken[1:][-1:]
        if rows and not taken:
            break
    return Probes(prompts[:_MOST_PROMPTS], rows, _thinned(places)) if rows else None


def _turns(
    conversation: Conversation, chat: ChatFormat, longest: int, longest_first: int
) -> Iterator[tuple[ProbePrompt, list[int]]]:
    for number, (messages, reply) in enumerate(conversation.exchanges):
        try:
            prompt, target = chat.target(messages, reply, conversation.tools)
        except RenderError:
            return
        if len(prompt) + len(target) > (longest if number else longest_first):
            return
        yield ProbePrompt.of(chat, messages, conversation.tools, chat.thinks_in(reply)), target


def _thinned(places: list[list[int]]) -> list[list[int]]:
    """Logits are wide, so long replies are sampled evenly. A row's last place, which predicts its stop, stays."""
    share = min(_MOST_PLACES / sum(map(len, places)), 1)
    counts = [max(int(len(row) * share), 1) for row in places]
    return [
        sorted(row[round(index)] for index in np.linspace(len(row) - 1, 0, count))
        for row, count in zip(places, counts, strict=True)
    ]
