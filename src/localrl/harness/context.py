"""The messages that the model sees on a turn, and what the harness says of its own accord."""

from collections.abc import Sequence
from dataclasses import replace

from localrl.harness.transcript import record_of
from localrl.recipe.harness import HarnessSettings
from localrl.recipe.scaffold import Scaffold
from localrl.records import Episode, Message, Turn, titled

_SHORT_LINE = 80
CHECK = (
    "Before you finish, check your work against every part of the task. "
    "Mend what is wrong, then give your final answer again."
)
_NUDGE = "You have done this {times} times, with the same result. Try something else."
_LONGEST_LOOP = 4
_SUMMARY = (
    "This try may have failed. In a few sentences, say what it found out, what went wrong, and what to do next time."
)
_PROPOSAL = (
    "Do not start. Write a better scaffold for tasks like this: up to four lines of plain words, "
    "which begin Strategy:, Memory:, Errors: or Order:."
)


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


def nudge(turns: Sequence[Turn], times: int | None) -> dict[str, str]:
    """Where the last turns are one step, or a short cycle of steps, with the same results `times` over."""
    if times is None:
        return {}
    steps = [(turn.action, turn.observation) for turn in turns[-times * _LONGEST_LOOP :]]
    looping = any(steps[-length * times :] == steps[-length:] * times for length in range(1, _LONGEST_LOOP + 1))
    return {"notice": _NUDGE.format(times=times)} if steps and looping else {}


def summary_question(episode: Episode, instructions: str, most: int) -> list[Message]:
    earlier = f"From the try before: {episode.guidance['last try']}\n\n" if "last try" in episode.guidance else ""
    system = f"You review the record of an agent, whose instructions were:\n{instructions}"
    content = f"{earlier}{record_of(episode, most)}\n\n{_SUMMARY}"
    return [{"role": "system", "content": system}, {"role": "user", "content": content}]


def proposal_question(episode: Episode, last: Scaffold | None) -> list[Message]:
    """It begins as the task's own prompt does, so the two share their first tokens."""
    return guided(episode, {"last scaffold": last.text if last else "None.", "now": _PROPOSAL})
