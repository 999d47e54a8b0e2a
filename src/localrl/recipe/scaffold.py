"""A scaffold: advice on how to go about a task. It is only ever shown to the model, so it can change nothing else."""

import re
from typing import Self

from pydantic import ValidationError, field_validator, model_validator

from localrl.recipe.section import Section, first_problem, setting

LONGEST_PART = 400
_MARKUP = re.compile(r"```|<[|/\w][^>]*>|<\||\[/?[A-Z_]{3,}\]")
_LINE = re.compile(r"[-* ]*(\w+)\**\s*:(?:\*\*)?\s*(.*)")


class Scaffold(Section):
    """Advice to the model on how to approach a task, in up to four parts."""

    strategy: str = setting("", "The approach.", max_length=LONGEST_PART)
    memory: str = setting("", "What to look up, and what to write down.", max_length=LONGEST_PART)
    errors: str = setting("", "What to do when a step fails.", max_length=LONGEST_PART)
    order: str = setting("", "The order of work.", max_length=LONGEST_PART)

    @classmethod
    def parse(cls, text: str) -> "Scaffold":
        """Reads what `text` gives. Anything else raises `ValueError`."""
        parts: dict[str, str] = {}
        for line in filter(None, map(str.strip, text.splitlines())):
            match = _LINE.fullmatch(line)
            if not match or match[1].lower() not in cls.model_fields:
                raise ValueError(f"{line[:60]!r} does not start with Strategy:, Memory:, Errors: or Order:")
            if match[1].lower() in parts:
                raise ValueError(f"it has {match[1]} twice")
            parts[match[1].lower()] = match[2]
        try:
            return cls(**parts)
        except ValidationError as error:
            raise ValueError(" ".join(first_problem(error)).strip()) from None

    @property
    def text(self) -> str:
        return "\n".join(f"{name.capitalize()}: {part}" for name, part in self if part)

    @field_validator("*")
    @classmethod
    def _plain_line(cls, value: str) -> str:
        line = " ".join(value.split())
        if _MARKUP.search(line) or not line.isprintable():
            raise ValueError("must be plain words, with no code block, tag or special token")
        return line

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.text:
            raise ValueError("a scaffold needs one of strategy, memory, errors and order")
        return self
