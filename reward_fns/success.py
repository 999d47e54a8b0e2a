"""1 for a win, and 0 otherwise."""

from localrl import Episode


def success(episodes: list[Episode]) -> list[float]:
    return [float(episode.won) for episode in episodes]
