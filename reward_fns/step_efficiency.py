"""For a win, the share of the step budget that was left. Harness calls are steps too."""

from localrl import Episode


def step_efficiency(episodes: list[Episode]) -> list[float]:
    return [episode.won * (episode.max_steps - len(episode.turns)) / episode.max_steps for episode in episodes]
