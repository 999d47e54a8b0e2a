"""The prompts and replies on which builds are compared with the trained model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from localrl.chat.format import ChatFormat, RenderError
from localrl.data.conversations import Conversation
from localrl.models.streamed import stream_device
from localrl.records import Message, Tool

_FEWEST_PLACES, _MOST_PLACES = 64, 512
_STRETCH = 4
"""The token budget is multiplied by this where prompts are so long that it would hold too few reply tokens."""
_ROWS_OF_A_CONVERSATION = 3
_MOST_QUESTIONS = 16

ProbeInput = tuple[list[Message], list[Tool], bool]
"""Messages, tools, and whether thinking is on."""


@dataclass(frozen=True)
class ProbePrompt:
    """A prompt to check a build with, and the text and ids that training makes of it."""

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
    """The prompts and token sequences on which builds are checked."""

    questions: list[ProbeInput]
    rows: list[list[int]]
    places: list[list[int]]
    """For each row, positions whose next token is the assistant's."""

    def prompts(self, chat: ChatFormat) -> list[ProbePrompt]:
        """Shortest first. They are rendered anew, as some templates print the date."""
        return sorted((ProbePrompt.of(chat, *question) for question in self.questions), key=lambda p: len(p.ids))

    @torch.no_grad()
    def logits(self, model: Any) -> torch.Tensor:
        """[places, vocabulary], from a transformers model. It is called once, and its head sees only those places."""
        width = max(map(len, self.rows))
        ids = torch.tensor([row + [0] * (width - len(row)) for row in self.rows])
        flat = [number * width + place for number, places in enumerate(self.places) for place in places]
        head, weight = model.get_output_embeddings(), model.get_input_embeddings().weight
        device = stream_device() if weight.is_meta else weight.device
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[flat][None], prepend=True):
            logits: torch.Tensor = model(input_ids=ids.to(device), use_cache=False).logits[0]
        return logits.float().cpu()


def choose_probes(
    conversations: Iterable[Conversation], chat: ChatFormat, budget: int, max_length: int
) -> Probes | None:
    """The leading turns of the leading conversations, as padded rows of about `budget` tokens in all.

    A conversation's last turn is among the questions even where it is too long for a row.
    """
    questions: list[ProbeInput] = []
    rows: list[list[int]] = []
    places: list[list[int]] = []
    for conversation in conversations:
        turns, first_row = list(_turns(conversation, chat, max_length)), len(rows)
        for _, prompt, reply in turns:
            continues = len(rows) > first_row and prompt[: len(rows[-1])] == rows[-1]
            count, length = len(rows) + (not continues), len(prompt) + len(reply)
            limit = budget if sum(map(len, places)) >= _FEWEST_PLACES else _STRETCH * budget
            if rows and count * max(length, *map(len, rows)) > limit:
                break
            if len(rows) > first_row and (count - first_row > _ROWS_OF_A_CONVERSATION or length > budget):
                break
            if not continues:
                rows.append([])
                places.append([])
            rows[-1] = prompt + reply
            places[-1] += range(len(prompt) - 1, length - 1)
        questions += [question for question, _, _ in turns[:1] + turns[1:][-1:]]
        if turns and len(rows) == first_row:
            break
    return Probes(questions[:_MOST_QUESTIONS], rows, _thinned(places)) if rows else None


def _turns(
    conversation: Conversation, chat: ChatFormat, max_length: int
) -> Iterator[tuple[ProbeInput, list[int], list[int]]]:
    for messages, reply in conversation.exchanges:
        try:
            prompt, target = chat.target(messages, reply, conversation.tools)
        except RenderError:
            return
        if len(prompt) + len(target) > max_length:
            return
        yield (messages, list(conversation.tools), chat.thinks_in(reply)), prompt, target


def _thinned(places: list[list[int]]) -> list[list[int]]:
    """Logits are wide, so long replies are sampled evenly. A row's last place, which predicts its stop, stays."""
    share = min(_MOST_PLACES / sum(map(len, places)), 1)
    counts = [max(int(len(row) * share), 1) for row in places]
    return [
        sorted(row[round(index)] for index in np.linspace(len(row) - 1, 0, count))
        for row, count in zip(places, counts, strict=True)
    ]
