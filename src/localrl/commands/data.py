"""`localrl data`: checks, converts and shows data, without training on it."""

import json
from collections import deque
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from localrl.chat.format import ChatFormat
from localrl.data.conversations import from_transcript
from localrl.data.examples import Tokenizer
from localrl.data.statistics import DataStatistics
from localrl.data.transcripts import Transcript, read_transcripts, without_failures
from localrl.errors import InputError
from localrl.files import created, require_new
from localrl.models.source import capped_length
from localrl.recipe.explain import explain
from localrl.recipe.model import AgentSettings, ModelSettings
from localrl.recipe.paths import require_existing
from localrl.recipe.section import Section
from localrl.recipe.sft import SftSettings
from localrl.runtime.loading import load_chat
from localrl.runtime.targets import Target, named_recipe, with_model

_LENGTHS = ("tokens", "learned_tokens", "too_long", "shortened", "left_out", "without_reasoning", "without_text")


class _DataSettings(Section):
    """The parts of a recipe that decide how data is tokenized."""

    model: ModelSettings
    agent: AgentSettings = AgentSettings()
    split_long: bool = SftSettings.model_fields["split_long"].default

    def tokenizer(self, chat: ChatFormat) -> Tokenizer:
        return Tokenizer(chat, self.model.max_length, self.split_long)


def check(source: str, recipe_name: str | None, model: str | None) -> dict[str, Any]:
    """With a recipe or a model, each row is also rendered and measured."""
    statistics = DataStatistics()
    deque(statistics.read(source), maxlen=0)
    if not recipe_name and not model:
        return statistics.report()
    settings = _settings(recipe_name, model)
    tokenizer = settings.tokenizer(load_chat(settings.model, settings.agent, statistics.uses_tools))
    statistics = DataStatistics()
    deque(tokenizer.read(source, statistics), maxlen=0)
    lengths = {name: tokenizer.counts[name] for name in _LENGTHS}
    return statistics.report() | {
        "lengths": {"max_length": settings.model.max_length} | lengths,
        "warnings": tokenizer.warnings(),
    }


def convert(source: str, out: Path) -> dict[str, Any]:
    require_new(out, source)
    statistics = DataStatistics()
    with created(out) as partial, partial.open("w", encoding="utf-8") as stream:
        for transcript in statistics.read(source):
            print(json.dumps(transcript.as_row()), file=stream)
        statistics.settle(skip_bad_rows=True)
    return statistics.report()


def show(source: str, number: int | None, recipe_name: str | None, model: str | None) -> dict[str, Any]:
    """The sequences that SFT makes of one row, as pieces of text that are learned or not."""
    transcript = without_failures(_find(source, number))
    settings, conversation = _settings(recipe_name, model), from_transcript(transcript)
    chat = load_chat(settings.model, settings.agent, conversation.uses_tools)
    tokenizer = settings.tokenizer(chat)
    sequences: list[list[tuple[list[int], bool]]] = []
    ids: list[int] = []
    for tokens in tokenizer.example(conversation):
        if tokens.kept < len(ids) or not sequences:
            sequences.append([(ids[: tokens.kept], False)])
        sequences[-1] += [(tokens.added, False), (tokens.reply, True)]
        ids[tokens.kept :] = tokens.added + tokens.reply
    texts = [[(chat.decode(piece), learned) for piece, learned in pieces if piece] for pieces in sequences]
    return {
        "title": f"{transcript.row.place} ({transcript.format}), as {settings.model.name} reads it",
        "sequences": texts,
        "warnings": tokenizer.warnings() or ["Its feedback says that every reply failed."] * (not sequences),
    }


def _find(source: str, number: int | None) -> Transcript:
    problem = f"{source} has no {f'row {number}' if number else 'conversations'}."
    for found in read_transcripts(source):
        row = found.row if isinstance(found, Transcript) else found
        if number in (None, row.number):
            if isinstance(found, Transcript):
                return found
            problem = f"{row.place}: {row.problem}."
            if number:
                break
    raise InputError(problem)


def _settings(name: str | None, model: str | None) -> _DataSettings:
    raw = named_recipe(name) if name else {"model": {"name": named_recipe("quickstart")["model"]["name"]}}
    sections = {key: raw[key] for key in ("model", "agent") if key in raw}
    sections |= {key: value for key, value in (raw.get("sft") or {}).items() if key == "split_long"}
    if model:  # Only its template matters, and there are no overrides with which to make the rest fit it.
        model = Target(model).model_name
        longest = raw["model"].get("max_length", ModelSettings(name=model).max_length)
        sections["model"] = {"name": model, "quantization": "none", "max_length": capped_length(model, longest)}
        sections["model"]["chat_template"] = with_model(raw["model"], model).get("chat_template")
    require_existing(sections)
    try:
        return _DataSettings.model_validate(sections)
    except ValidationError as error:
        raise InputError(explain(error)) from None
