"""Measures the trained model once, and keeps the result."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from localrl import console
from localrl.chat.tool_calls import assistant_message
from localrl.data.conversations import Conversation
from localrl.errors import InputError
from localrl.export.check.probes import choose_probes
from localrl.export.check.reference import Reference
from localrl.export.source import ExportSource
from localrl.files import fingerprint

Running = Callable[[bool], AbstractContextManager[Any]]
"""Gives the model, with its adapter on or off."""

_SMALL_TALK = (
    ("What can you do?", "I can answer questions, explain ideas, and help you to plan a task step by step."),
    ("What is 17 times 6?", "17 times 6 is 102."),
    ("Write a Python function that reverses a string.", "def reverse(text):\n    return text[::-1]"),
    ("The build fails on a missing header. What next?", "Find the package that provides it, install that, and retry."),
    ("Name the capital of Peru.", "The capital of Peru is Lima."),
    ("Say in one sentence why the sky is blue.", "Air scatters blue light more than red, so blue comes from all over."),
)


def reference_of(source: ExportSource, running: Running, path: Path) -> Reference:
    """The run's own or the one at `path`, if it is still this model's. Otherwise a new one, saved at `path`."""
    chat, limits = source.chat, (source.settings.check_tokens, source.max_length)
    for file in (source.reference, path):
        # A run's own stays good whatever base is named now, and so shows up a wrong one.
        base = None if file == source.reference else source.base
        made_from = fingerprint(source.identity, base, limits[0], source.prompts_from)
        if file and file.is_file() and (saved := Reference.load(file)).made_from == made_from:
            return saved
    probes = choose_probes(source.conversations(), chat, *limits)
    if probes is None:
        console.warn(
            "With no prompts of the model's own, builds are checked on small talk. Add sft.data=FILE for yours."
        )
        probes = choose_probes(_small_talk(), chat, *limits)
    if probes is None:
        raise InputError(f"No prompt fits in model.max_length={source.max_length} tokens to check builds with.")
    console.say("Recording the trained model's log-probs.")
    with running(True) as model:
        reference = Reference.of(probes, made_from, probes.logits(model), chat.stop_ids)
    with running(False) as model:
        reference = reference.with_base(probes.logits(model))
    reference.save(path)
    return reference


def _small_talk() -> Iterator[Conversation]:
    for question, answer in _SMALL_TALK:
        yield Conversation("small talk", [([{"role": "user", "content": question}], assistant_message(answer))], ())
