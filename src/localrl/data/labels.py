"""What is known of a conversation besides its messages. It is stored in a row's `localrl` column."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from localrl.chat.wire import from_wire
from localrl.records import Message
from localrl.rows.feedback import COLUMN, PASS_SCORE

FORMAT = 1


class UserTurn(BaseModel):
    """A user's turn that was served, with its routing and its feedback."""

    start: int = Field(ge=0)
    """The index of the user's message."""
    tier: int
    demand: float
    features: dict[str, float]
    score: float | None = None


class PromptEdit(BaseModel):
    """A reply's prompt, as the first `kept` messages and then `added`."""

    kept: int
    added: list[Message]

    @field_validator("added")
    @classmethod
    def _readable(cls, added: list[Message]) -> list[Message]:
        for message in added:
            from_wire(message)
        return added


class Labels(BaseModel):
    """A conversation's metadata, such as its id, kind and feedback."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    id: str = ""
    kind: str = ""
    """The capability that it shows."""
    demand: float | None = None
    score: float | None = Field(None, ge=0, le=1)
    """How far it reached its goal."""
    pass_score: float = Field(PASS_SCORE, gt=0, le=1)
    """Feedback below it is a failure. The gates write their own here."""
    cut_off: list[int] = []
    """The indexes of replies that ran into a limit."""
    turns: list[UserTurn] = []
    prompts: dict[int, PromptEdit] = {}
    """By a reply's index, where a window or an always-on workspace made its prompt differ from what precedes it."""

    @classmethod
    def read(cls, value: Any) -> "Labels":
        if isinstance(value, dict) and "format" in value:  # One that a user writes needs none.
            value = dict(value)
            if (number := value.pop("format")) != FORMAT:
                raise ValueError(f"its '{COLUMN}' has format {number!r:.20}. Upgrade localrl to read it")
        try:
            return cls.model_validate(value or {})
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"its '{'.'.join(map(str, (COLUMN, *first['loc'])))}' is wrong: {first['msg']}") from None

    def feedback_on(self, index: int) -> float | None:
        """For the message at `index`: that on its user turn, or else that on the whole conversation."""
        turn = next((turn for turn in reversed(self.turns) if turn.start <= index), None)
        return turn.score if turn and turn.score is not None else self.score

    def column(self) -> dict[str, Any]:
        known = self.model_dump(exclude_defaults=True)
        return {COLUMN: {"format": FORMAT, **known}} if known else {}
