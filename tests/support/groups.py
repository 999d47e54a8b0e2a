"""Scored groups of random tokens, for tests of gradients."""

import random

from localrl.records import Episode, Task, Tokens, Turn
from tests.support.models import reference_logprobs


def rollout(turns, reward):
    return Episode(Task("t", "t"), 9, turns=[Turn({}, None, "", tokens=t) for t in turns], rewards={"r": reward})


def branching_groups(policy):
    """Groups with shared openings, shared and distinct replies, and turns that rewrite their history."""
    rng = random.Random(0)

    def noise(length, kinds=250):
        return [rng.randrange(kinds) for _ in range(length)]

    def member(opening):
        turns, history = [], []
        for turn in range(3):
            prompt = (history[: rng.choice([None, None, -9])] if turn else opening) + noise(turn * 20)
            reply = noise(rng.randint(1, 4), kinds=2)
            turns.append(Tokens.after(history, prompt, reply))
            turns[-1].logprobs = reference_logprobs(policy, prompt, reply).tolist()
            history = prompt + reply
        return rollout(turns, rng.random())

    system = noise(90)
    return [[member(opening) for _ in range(4)] for opening in (system + noise(30), system + noise(12))]
