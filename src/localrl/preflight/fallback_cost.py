"""Says, as a factor, what it costs a recipe that its model cannot share prefixes."""

from typing import NamedTuple

from localrl import console
from localrl.chat.format import ChatFormat, RenderError
from localrl.chat.thoughts import keeps_history
from localrl.chat.tool_calls import assistant_message
from localrl.models.packing import segments
from localrl.models.policy import Policy
from localrl.preflight.sharing import PROBE
from localrl.recipe.schema import Recipe
from localrl.records import Message, Tokens

_MOST_TURNS = 20
_SENTENCES_IN_A_TASK = 12
"""About 300 tokens, as in ALFWorld with its instructions."""


class Factors(NamedTuple):
    """The tokens that the plain path computes, over those that it would with shared prefixes."""

    training: float
    sampling: float
    turns: int
    """Of the episodes that they were counted on."""


def mention_plain_path(policy: Policy, chat: ChatFormat, recipe: Recipe) -> None:
    """Says nothing where the fast paths are in use, or where there are no episodes."""
    if policy.sampler != "plain" or not recipe.env:
        return
    group_size = recipe.grpo.group_size if recipe.grpo else 1
    try:
        factors = plain_path_factors(chat, recipe.env.max_steps, recipe.harness.window, group_size)
    except RenderError:  # Such a template can be sampled from but not trained with, which training says itself.
        return
    episodes = f"episodes of {factors.turns} short turns" if factors.turns > 1 else "short episodes"
    line = f"Without shared prefixes, {episodes} take {factors.sampling:.1f} times the tokens to sample"
    if not policy.shares_prefixes:
        line += f", and {factors.training:.1f} times the tokens to train"
        if factors.turns > 1 and not keeps_history(chat):
            line += ". With Qwen3.5, agent.preserve_thinking=true cuts the cost of training"
    console.say(f"{line}.")


def plain_path_factors(chat: ChatFormat, turns: int, window: int | None, group_size: int) -> Factors:
    """Counted with the model's own template, on a group of made-up episodes that share only their task."""
    task: Message = {"role": "user", "content": " ".join([PROBE] * _SENTENCES_IN_A_TASK)}
    history, played, ids = list[Message](), list[Tokens](), list[int]()
    for number in range(turns := min(turns, _MOST_TURNS)):
        reply = assistant_message(f"go to shelf {number}")
        prompt, answer = chat.target([task, *(history[-2 * window :] if window else history)], reply)
        played.append(Tokens.after(ids, prompt, answer))
        ids = prompt + answer
        history += [reply, {"role": "user", "content": PROBE}]
    opening, new = len(played[0].added), sum(len(turn.added) + len(turn.reply) for turn in played)
    shared = new - opening + opening / group_size
    trained = sum(len(segment.ids) for segment in segments(played))
    return Factors(trained / shared, (new + sum(turn.kept for turn in played)) / shared, turns)
