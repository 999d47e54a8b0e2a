"""Distinct verbs over actions. It encourages trying things at first, and fades to 0 on a cosine."""

import math

from localrl import Episode


def diversity(episodes: list[Episode], progress: float) -> list[float]:
    fade = (1 + math.cos(math.pi * progress)) / 2
    return [fade * _distinct_share(episode) for episode in episodes]


def _distinct_share(episode: Episode) -> float:
    # An invalid action adds no verb, or nonsense would be the most diverse policy of all.
    verbs = {turn.action.verb for turn in episode.turns if turn.action and turn.valid}
    return len(verbs) / max(len(episode.turns), 1)
