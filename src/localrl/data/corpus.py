"""A recipe's `sft.data`. It is read as often as it is needed, and never held."""

from collections.abc import Iterator, Sequence

from localrl import console
from localrl.chat.format import ChatFormat
from localrl.data.conversations import Conversation, from_transcript
from localrl.data.demand import Predictor
from localrl.data.examples import Example, Tokenizer
from localrl.data.gates.overlap import Overlap
from localrl.data.held_out import ScreenedStatistics
from localrl.data.spool import Spool
from localrl.data.statistics import DataStatistics
from localrl.recipe.sft import SftSettings


class Corpus:
    """The conversations of `sft.data`, streamed from their files."""

    def __init__(self, settings: SftSettings | None) -> None:
        """Reads every row, so that a bad one is named before the model loads."""
        self._settings = settings
        self._sources = settings.data if settings else []
        curriculum = settings.curriculum if settings else None
        self.predictor = Predictor.load(curriculum.router) if curriculum else None
        statistics = DataStatistics()
        self._count = sum(1 for source in self._sources for _ in statistics.read(source))
        statistics.settle(bool(settings and settings.skip_bad_rows))
        self.uses_tools = statistics.uses_tools

    def __iter__(self) -> Iterator[Conversation]:
        return (from_transcript(transcript) for source in self._sources for transcript in DataStatistics().read(source))

    def examples(self, chat: ChatFormat, max_length: int, held_out: Overlap) -> Spool[Example]:
        examples: Spool[Example] = Spool()
        if not self._settings or not self._sources:
            return examples
        statistics = ScreenedStatistics(held_out)
        tokenizer = Tokenizer(chat, max_length, self._settings.split_long, self.predictor)
        with console.progress("Tokenizing", self._count) as advance:
            for example in (example for source in self._sources for example in tokenizer.read(source, statistics)):
                examples.extend([example] if example else [])
                advance(1, "")
        statistics.settle(self._settings.skip_bad_rows)
        statistics.announce()
        statistics.announce_leaks("sft.data")
        tokenizer.settle()
        return examples


def any_tools(sources: Sequence[str]) -> bool:
    return any(from_transcript(one).uses_tools for source in sources for one in DataStatistics().read(source))
