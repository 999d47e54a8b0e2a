"""An episode's tokens as they would have been with some calls cut out: new prompts, and the very replies."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from localrl.chat.format import ChatFormat
from localrl.chat.tool_calls import assistant_message
from localrl.harness.context import context
from localrl.harness.pruning import pruned
from localrl.records import Action, Episode, Tokens, Turn
from localrl.rollout.rules import Rules
from localrl.train.logprobs import NO_BAN
from localrl.train.packing import Ints, common_prefix

Cut = frozenset[int]
"""The numbers of the turns that are left out."""


class Retelling:
    def __init__(self, chat: ChatFormat, rules: Rules, max_length: int) -> None:
        self._chat, self._rules, self._max_length = chat, rules, max_length
        self._reply = lru_cache(256)(self._render_reply)

    def tokens(self, episode: Episode, cut: Cut, turns: Iterable[int]) -> dict[int, Tokens]:
        """By each of `turns` that still fits in the model, as numbered before the cut. Each follows the one before."""
        rules, result, before = self._rules, {}, list[int]()
        shorter = pruned(episode, cut, rules.harness)
        for number in turns:
            place, played = number - sum(call < number for call in cut), episode.turns[number].tokens
            assert played
            messages = context(shorter, place, shorter.turns[place].shown, rules.harness)
            prompt = self._chat.prompt(messages, rules.actions.tools)
            if len(prompt) + len(played.reply) <= self._max_length:
                result[number], before = Tokens.after(before, prompt, played.reply), prompt + played.reply
        return result

    def bans(self, turn: Turn) -> Ints:
        """[reply's tokens, calls on offer]: the token with which each call would have parted from this action.

        One that could also begin a tool of the environment's is not banned.
        """
        assert turn.tokens and turn.action
        actions, calls, reply = self._rules.actions, list(self._rules.harness_actions), np.array(turn.tokens.reply)
        content, reasoning = turn.message["content"], turn.message.get("reasoning_content", "")
        if actions.style == "text":
            lead = content.rpartition(turn.action.text)[0]
        else:
            lead = content if turn.message.get("tool_calls") else ""
        names = (tool["function"]["name"] for tool in actions.tools)
        others = [self._reply(reasoning, lead, name) for name in names if name not in calls]
        banned = np.full((len(reply), len(calls)), NO_BAN)
        for column, name in enumerate(calls):
            fork = common_prefix(reply, rival := self._reply(reasoning, lead, name))
            if fork < min(len(reply), len(rival)) and all(common_prefix(rival, other) <= fork for other in others):
                banned[fork, column] = rival[fork]
        return banned

    def _render_reply(self, reasoning: str, lead: str, name: str) -> Ints:
        """A call of `name`, after the same thinking and words as some action."""
        actions = self._rules.actions
        if actions.style == "text":
            reply = assistant_message(f"{lead}{name} it", reasoning=reasoning)
        else:
            reply = assistant_message(lead, [Action(name, {})], reasoning)
        return np.array(self._chat.target([{"role": "user", "content": "task"}], reply, actions.tools)[1])
