"""The messages that the model sees on a turn."""

from collections.abc import Sequence
from dataclasses import replace

from localrl.recipe.harness import HarnessSettings
from localrl.records import Episode, Message, Turn, titled

_SHORT_LINE = 80


def in_view(turns: Sequence[Turn], window: int | None) -> Sequence[Turn]:
    """The turns that are shown whole."""
    return turns if window is None else turns[-window:]


def guided(episode: Episode, guidance: dict[str, str]) -> list[Message]:
    messages = episode.prompt
    messages[-1]["content"] += titled(guidance)
    return messages


def context(episode: Episode, turn: int, shown: dict[str, str], settings: HarnessSettings) -> list[Message]:
    """The task, the turns before `turn` that the window allows, and what is shown on this turn alone."""
    messages, whole = guided(episode, episode.guidance), in_view(episode.turns[:turn], settings.window)
    older = episode.turns[: turn - len(whole)] if settings.older == "shorten" else []
    for past in (*map(_shortened, older), *whole):
        messages += past.messages
    messages[-1]["content"] += titled(shown)
    return messages


def _shortened(turn: Turn) -> Turn:
    line = turn.observation.strip().partition("\n")[0][:_SHORT_LINE]
    left_out = len(turn.observation.strip()) - len(line)
    return replace(turn, observation=f"{line} [{left_out} more characters]") if left_out else turn
