"""Conversations as tokens. Each reply is learned under the prompt that the model would really be given."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from random import Random

from localrl import console
from localrl.chat.format import ChatFormat, RenderError
from localrl.chat.history import one_call_each
from localrl.chat.tool_calls import assistant_message, calls_in
from localrl.data.conversations import Conversation, from_transcript
from localrl.data.curriculum import demand_of
from localrl.data.demand import Predictor
from localrl.data.statistics import DataStatistics
from localrl.errors import InputError
from localrl.harness.context import proposal_question
from localrl.recipe.scaffold import Scaffold
from localrl.records import Episode, Message, Tokens, Tool, derive_seed

_EPISODES_PER_PROPOSAL = 4
_AFTER_SHORTENING = 0.75
"""The share of the context that a shortened prompt fills, so that the next replies can follow in the same sequence."""


class Example(list[Tokens]):
    """A tokenized conversation: the ids of each reply to learn, and of its prompt."""

    demand = 0.0
    """It is set where there is a curriculum."""


class Tokenizer:
    """Turns conversations into examples, and counts what it had to shorten or leave out."""

    def __init__(
        self, chat: ChatFormat, max_length: int, split_long: bool = False, predictor: Predictor | None = None
    ) -> None:
        self._predictor = predictor
        self.counts: Counter[str] = Counter()
        self._chat = chat
        self._max_length = max_length
        self._split_long = split_long
        self._splits_calls = not chat.takes_several_calls
        self._drops_text = not chat.keeps_text_with_calls
        self._first_too_long = ""

    def read(self, source: str, statistics: DataStatistics) -> Iterator[Example]:
        """A row that the model's template refuses is rejected. One with no reply that fits gives an empty example."""
        for transcript in statistics.read(source):
            try:
                yield self.example(from_transcript(transcript))
            except RenderError as error:
                statistics.reject(transcript, str(error).rstrip(".").replace("The model's", "the model's", 1))

    def example(self, conversation: Conversation) -> Example:
        example = Example()
        if self._predictor and conversation.exchanges:
            example.demand = demand_of(conversation, self._predictor)
        previous: list[int] = []
        counts, frontier = Counter[str](), 0
        exchanges = _in_single_calls(conversation) if self._splits_calls else conversation.exchanges
        for messages, reply in exchanges:
            runs = expendable(messages) if self._split_long else []
            dropped = sum(run.start < frontier for run in runs)
            prompt, target = self._chat.target(without(messages, runs[:dropped]), reply, conversation.tools)
            if len(prompt) + len(target) > self._max_length and dropped < len(runs):
                dropped = self._fewest_to_drop(messages, reply, conversation.tools, runs, dropped)
                prompt, target = self._chat.target(without(messages, runs[:dropped]), reply, conversation.tools)
            if len(prompt) + len(target) > self._max_length:
                counts["left_out"] += 1
                continue
            example.append(Tokens.after(previous, prompt, target))
            previous, frontier = prompt + target, runs[dropped - 1].stop if dropped else 0
            counts.update(
                learned=1,
                shortened=int(dropped > 0),
                tokens=len(example[-1].added) + len(target),
                learned_tokens=len(target),
                without_reasoning=int("reasoning_content" in reply and not self._chat.renders_reasoning),
                without_text=int(self._drops_text and "tool_calls" in reply and bool(reply["content"].strip())),
            )
        counts["split"] = len(exchanges) > len(conversation.exchanges)
        if counts["left_out"] or counts["shortened"]:
            counts["too_long"] = 1
            self._first_too_long = self._first_too_long or conversation.source
        self.counts.update(counts)
        return example

    def warnings(self) -> list[str]:
        counts, lines = self.counts, []
        if counts["too_long"]:
            lines.append(
                f"{counts['too_long']} conversations are over model.max_length={self._max_length}. "
                f"Of {counts['learned'] + counts['left_out']} replies, {counts['shortened']} are learned without some "
                f"earlier turns, and {counts['left_out']} are left out. The first is {self._first_too_long}."
            )
        for name, part in (("without_reasoning", "reasoning"), ("without_text", "text beside a call")):
            if count := counts[name]:
                replies = "1 reply is" if count == 1 else f"{count} replies are"
                lines.append(f"The model's template has no place for {part}, so {replies} learned without it.")
        if count := counts["split"]:
            some = "1 conversation" if count == 1 else f"{count} conversations"
            lines.append(f"The model's template takes one call in a reply, so the calls of {some} are split up.")
        return lines

    def settle(self) -> None:
        if not self.counts["learned"]:
            raise InputError(
                f"No reply in the SFT examples fits in model.max_length={self._max_length} tokens. Raise it."
            )
        for line in self.warnings():
            console.warn(line)

    def _fewest_to_drop(
        self, messages: list[Message], reply: Message, tools: Sequence[Tool], runs: list[range], least: int
    ) -> int:
        def is_short(count: int) -> bool:
            length = sum(map(len, self._chat.target(without(messages, runs[:count]), reply, tools)))
            return length <= _AFTER_SHORTENING * self._max_length

        return bisect_left(range(len(runs)), True, lo=least + 1, key=is_short)


def _in_single_calls(conversation: Conversation) -> list[tuple[list[Message], Message]]:
    """The results that come between a reply's calls are in the prompt of the next reply."""
    exchanges = []
    for (messages, reply), (later, _) in pairwise([*conversation.exchanges, ([], {})]):
        answered = later[len(messages) : len(messages) + 1 + len(calls_in(reply))]
        before, turns = one_call_each(messages), one_call_each(answered) if answered[:1] == [reply] else [reply]
        exchanges += [(before + turns[:at], turn) for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    return exchanges


def tokenize(
    conversations: Iterable[Conversation], chat: ChatFormat, max_length: int, predictor: Predictor | None = None
) -> list[Example]:
    """For episodes, which are never shortened, as the model will not play so."""
    tokenizer = Tokenizer(chat, max_length, predictor=predictor)
    examples, refusals = [], []
    for conversation in conversations:
        try:
            examples += [example] if (example := tokenizer.example(conversation)) else []
        except RenderError as refusal:
            refusals.append(refusal)
    if refusals and not examples:
        raise refusals[0]
    if refusals:
        console.warn(f"{len(refusals)} episodes are left out. {refusals[0]}")
    tokenizer.settle()
    return examples


def proposal_examples(
    episodes: Sequence[Episode],
    scaffolds: Sequence[Scaffold],
    tools: Sequence[Tool],
    chat: ChatFormat,
    max_length: int,
    seed: int,
) -> list[Example]:
    """Any example answers any task and any last scaffold: this teaches the form, and GRPO which is better."""
    rng, conversations = Random(derive_seed(seed, "proposals")), []
    for episode in [episode for episode in episodes if episode.opening][::_EPISODES_PER_PROPOSAL]:
        question = proposal_question(episode, rng.choice([None, *scaffolds]))
        exchanges = [(question, assistant_message(scaffold.text)) for scaffold in scaffolds]
        conversations.append(Conversation(f"a scaffold for {episode.task.id}", exchanges, tools))
    return tokenize(conversations, chat.without_thinking(), max_length)


def check_proposal_limit(scaffolds: Sequence[Scaffold], chat: ChatFormat, limit: int) -> None:
    if (longest := max((len(chat.encode(scaffold.text)) + 1 for scaffold in scaffolds), default=0)) > limit:
        raise InputError(f"grpo.scaffolding.max_tokens is {limit}, but one of sft.scaffolds takes {longest}. Raise it.")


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


def expendable(messages: Sequence[Message]) -> list[range]:
    """Runs of messages, oldest first, such that what is left after dropping the first few is still a conversation.

    These stay: the system prompt, the first question with its answer, the latest question, and the latest calls with
    their results. A call is never parted from its results.
    """
    questions = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "user" and (not index or messages[index - 1]["role"] != "user")
    ]
    runs: list[range] = []
    for start, end in pairwise([*questions, len(messages)]):
        if start not in (questions[0], questions[-1]):
            runs += [] if any(m["role"] == "system" for m in messages[start:end]) else [range(start, end)]
            continue
        replies = [index for index in range(start, end) if messages[index]["role"] == "assistant"]
        runs += [range(first, after) for first, after in pairwise(replies) if "tool_calls" in messages[first]]
    return runs


def without(messages: Sequence[Message], runs: Sequence[range]) -> list[Message]:
    dropped = {index for run in runs for index in run}
    return [message for index, message in enumerate(messages) if index not in dropped]
