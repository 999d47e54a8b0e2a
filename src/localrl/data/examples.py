"""Conversations as tokens. Each reply is learned under the prompt that the model would really be given."""

from collections.abc import Sequence

from localrl import console
from localrl.chat.format import ChatFormat, RenderError
from localrl.data.conversations import Conversation
from localrl.errors import InputError
from localrl.records import Tokens

Example = list[Tokens]


def tokenize(conversations: Sequence[Conversation], chat: ChatFormat, max_length: int) -> list[Example]:
    """Leaves out replies that end beyond `max_length`, and says so."""
    examples = []
    with console.progress("Tokenizing", len(conversations)) as advance:
        for conversation in conversations:
            examples.append(_tokenize(conversation, chat, max_length))
            advance(1, "")
    if not any(examples):
        raise InputError(f"No reply in the SFT examples fits in model.max_length={max_length} tokens. Raise it.")

    replies = [reply for conversation in conversations for _, reply in conversation.exchanges]
    if left_out := len(replies) - sum(map(len, examples)):
        first = next(c for c, example in zip(conversations, examples, strict=True) if len(example) < len(c.exchanges))
        console.warn(
            f"{left_out} of {len(replies)} replies end beyond model.max_length={max_length} and are left out. "
            f"The first is in {first.source}."
        )
    if not chat.renders_reasoning and (thoughts := sum("reasoning_content" in reply for reply in replies)):
        console.warn(f"The model's template has no place for reasoning, so {thoughts} replies are learned without it.")
    return [example for example in examples if example]


def check_reply_limit(demonstrations: Sequence[Example], limit: int) -> None:
    """A model that imitates replies longer than the limit would be cut off whenever it plays."""
    lengths = [len(turn.reply) for example in demonstrations for turn in example]
    if over := sum(length > limit for length in lengths):
        problem = (
            f"agent.max_reply_tokens is {limit}, but {over} of the teacher's {len(lengths)} replies are longer, "
            f"up to {max(lengths)} tokens. Raise it, or the model will be cut off when it writes such a reply."
        )
        if over > len(lengths) / 10:
            raise InputError(problem)
        console.warn(problem)


def _tokenize(conversation: Conversation, chat: ChatFormat, max_length: int) -> Example:
    example: Example = []
    previous: list[int] = []
    for messages, reply in conversation.exchanges:
        try:
            prompt, target = chat.target(messages, reply, conversation.tools)
        except RenderError as error:
            raise InputError(f"{conversation.source}: {error}") from None
        if len(prompt) + len(target) <= max_length:
            example.append(Tokens.after(previous, prompt, target))
            previous = prompt + target
    return example
