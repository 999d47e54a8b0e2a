"""An episode as it would have gone without some of its harness calls. They never change the world, so it stays true."""

from collections.abc import Collection
from dataclasses import replace

from localrl.harness.progress import Progress
from localrl.harness.prompts import nudge
from localrl.recipe.harness import HarnessSettings
from localrl.records import Episode, Turn


def pruned(episode: Episode, cut: Collection[int], settings: HarnessSettings) -> Episode:
    """`cut` has the numbers of turns. Later turns lose what showed of them: their subgoals, and a nudge."""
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
