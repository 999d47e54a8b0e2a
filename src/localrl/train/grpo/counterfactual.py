"""An episode's tokens as they would have been with some calls cut out: new prompts, and the very replies."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from localrl.chat.format import ChatFormat, RenderError
from localrl.chat.tool_calls import assistant_message
from localrl.harness.context import context, nudge
from localrl.harness.workspace import Progress
from localrl.models.logprobs import NO_BAN
from localrl.models.packing import Ints, common_prefix
from localrl.recipe.harness import HarnessSettings
from localrl.records import Action, Episode, Message, Request, Tokens, Tool, Turn
from localrl.rollout.spec import EpisodeSpec

Cut = frozenset[int]
"""The numbers of the turns that are left out."""


def pruned(episode: Episode, cut: Collection[int], settings: HarnessSettings) -> Episode:
    """The episode without some optional calls, which never change the world. Their subgoals and nudges go too."""
    if requests := list(episode.requests()):
        return _pruned_requests(episode, cut, requests)
    progress, turns = Progress(), list[Turn]()
    for number, turn in enumerate(episode.turns):
        if number in cut:
            continue
        shown = {title: text for title, text in turn.shown.items() if title != "notice"}
        if "progress" in shown:
            shown["progress"] = progress.summary()
        turn = replace(turn, shown=shown | nudge(turns, settings.nudge_after))
        if turn.harness and turn.action and turn.action.name == "commit":
            progress.commit(turn.action.argument)
            turn.observation = progress.summary()
        turns.append(turn)
    return replace(episode, turns=turns)


def _pruned_requests(
    episode: Episode, cut: Collection[int], requests: list[tuple[list[Message], list[Tool]]]
) -> Episode:
    """For the user's own agent. A call is optional only if every later request holds it, and in the same place."""
    turns, dropped = [], set[int]()
    for number, (turn, (messages, tools)) in enumerate(zip(episode.turns, requests, strict=True)):
        if number in cut:
            dropped.update(range(len(messages), len(messages) + len(turn.messages)))
        else:
            left = [message for index, message in enumerate(messages) if index not in dropped]
            turns.append(replace(turn, request=Request(0, left, tools)))
    return replace(episode, turns=turns)


class Counterfactual:
    """Renders an episode's prompts with some calls left out, and keeps the token ids of its replies."""

    def __init__(self, chat: ChatFormat, spec: EpisodeSpec, max_length: int) -> None:
        self._chat, self._spec, self._max_length = chat, spec, max_length
        self._reply = lru_cache(256)(self._render_reply)

    def tokens(self, episode: Episode, cut: Cut, turns: Iterable[int]) -> dict[int, Tokens]:
        """By each of `turns` that still fits in the model, as numbered before the cut. Each follows the one before."""
        spec, result, before = self._spec, {}, list[int]()
        shorter = pruned(episode, cut, spec.harness)
        requests = list(shorter.requests())
        for number in turns:
            place, played = number - sum(call < number for call in cut), episode.turns[number].tokens
            assert played
            if requests:
                prompt = self._chat.prompt(*requests[place])
            else:
                messages = context(shorter, place, shorter.turns[place].shown, spec.harness)
                prompt = self._chat.prompt(messages, spec.actions.tools)
            if len(prompt) + len(played.reply) <= self._max_length:
                result[number], before = Tokens.after(before, prompt, played.reply), prompt + played.reply
        return result

    def bans(self, turn: Turn) -> Ints:
        """[reply's tokens, calls on offer]: the token with which each call would have parted from this action.

        One that could also begin a tool of the environment's is not banned, and nothing is in a call. But before
        a reply that calls nothing, a read-only call is banned even so, or habit would pass for its value.
        """
        assert turn.tokens
        read_only = self._spec.env.read_only
        calls, reply = [*self._spec.harness_actions, *read_only], np.array(turn.tokens.reply)
        banned = np.full((len(reply), len(calls)), NO_BAN)
        if turn.is_optional:
            return banned
        names = [tool["function"]["name"] for tool in self._spec.actions.tools] or [c.name for c in turn.tool_calls]
        others = [self._in_place_of(turn, name) for name in names if name not in calls]
        for column, name in enumerate(calls):
            fork = common_prefix(reply, rival := self._in_place_of(turn, name))
            rivals = () if name in read_only and not turn.tool_calls else others
            if fork < min(len(reply), len(rival)) and all(common_prefix(rival, other) <= fork for other in rivals):
                banned[fork, column] = rival[fork]
        return banned

    def start(self, turn: Turn) -> int:
        """Where a call's argument begins in its reply, and 0 for an action."""
        assert turn.tokens and turn.action
        if not turn.is_optional:
            return 0
        return common_prefix(np.array(turn.tokens.reply), self._in_place_of(turn, turn.action.name))

    def _in_place_of(self, turn: Turn, name: str) -> Ints:
        """A call of `name`, after the same thinking and words."""
        return self._reply(turn.message.get("reasoning_content", ""), self._spec.actions.lead(turn.message), name)

    def _render_reply(self, reasoning: str, lead: str, name: str) -> Ints:
        actions = self._spec.actions
        if actions.style == "text":
            reply = assistant_message(f"{lead}{name} ?", reasoning=reasoning)
        else:
            reply = assistant_message(lead, [Action(name, {})], reasoning)
        try:
            return np.array(self._chat.target([{"role": "user", "content": "task"}], reply, actions.tools)[1])
        except RenderError:  # The model's words can hold the template's own marks, such as a stray </think>.
            return np.zeros(0, dtype=np.int64)
