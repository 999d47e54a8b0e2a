"""The ways in which model families mark the thought before a reply."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ThoughtTags:
    """What a model writes before and after its thought, with the line breaks that its family is trained on."""

    before: str
    after: str

    @property
    def opening(self) -> str:
        return self.before.strip()

    @property
    def closing(self) -> str:
        return self.after.strip()

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def split(self, text: str, is_open: bool) -> tuple[str, str]:
        """A reply's thought and the rest. `is_open` says that its prompt has opened the thought."""
        if not is_open and not text.lstrip().startswith(self.opening):
            return "", text
        thought, _, rest = text.lstrip().removeprefix(self.opening).partition(self.closing)
        return thought.strip(), rest.lstrip()

    def target(self, prompt: str, text: str, thought: str, thinking: bool) -> str:
        """What the model should write after `prompt`, given the `text` that its template has for the reply.

        Many templates leave the thought out, as they only expect to render earlier replies. Others write an empty one.
        """
        is_open = self.is_open(prompt)
        written, rest = self.split(text, is_open) if self.closing in text else ("", text)
        if rest != text and written == thought.strip():
            return text if thinking or is_open else rest
        return f"{'' if is_open else self.before}{thought}{self.after}{text}" if thought or is_open else text


THINK = ThoughtTags("<think>\n", "\n</think>\n\n")
MISTRAL = ThoughtTags("[THINK]", "[/THINK]")
GEMMA = ThoughtTags("<|channel>thought\n", "\n<channel|>")
THOUGHT_TAGS = (THINK, MISTRAL, GEMMA)
