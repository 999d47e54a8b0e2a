"""An episode as another model is shown it: the task, the actions and their results, but none of the reasoning."""

import json

from localrl.records import ACT, Action, Episode, clipped

_SHORTEST_PART = 40


def record_of(episode: Episode, most: int, whole: bool = False) -> str:
    """To fit `most` characters, results are cut first, then actions.

    Unless every turn must be there, the latest result keeps its share, and the oldest turns go if that is not enough.
    Each part is a JSON string with no special token, so that the agent cannot write lines of the record itself.
    """
    played = [(turn.calls or [turn.action], turn.observation) for turn in episode.turns if turn.action]
    action_chars = result_chars = most
    while True:
        head = [f"Earlier, {past['role']}: {quoted(past['content'], result_chars)}" for past in episode.history]
        head.append(f"Task: {quoted(episode.opening, max(action_chars, most // 4))}")
        latest = result_chars if whole else max(result_chars, most // 4)
        steps = [
            f"Action: {'; '.join(written(action, action_chars) for action in actions)}"
            + (f"\nResult: {quoted(result, latest if number == len(played) else result_chars)}" if result else "")
            for number, (actions, result) in enumerate(played, 1)
        ]
        if len(record := "\n".join([*head, *steps])) <= most or action_chars <= _SHORTEST_PART:
            break
        if result_chars > _SHORTEST_PART:
            result_chars //= 2
        else:
            action_chars //= 2
    for dropped in range(1, len(steps)):
        if whole or len(record) <= most:
            break
        record = "\n".join([*head, f"[{dropped} steps left out]", *steps[dropped:]])
    return record


def written(action: Action, most: int) -> str:
    if action.name == ACT:
        return quoted(action.argument, most)
    # The model chooses the names too, where nothing checks them against a schema.
    names = (name if name.isidentifier() else quoted(name, most) for name in action.arguments)
    values = (quoted(str(value), most) for value in action.arguments.values())
    return f"{action.name}({', '.join(map('{}={}'.format, names, values))})"


def quoted(text: str, most: int) -> str:
    return json.dumps(plain(clipped(text, most)), ensure_ascii=False)


def plain(text: str) -> str:
    """With nothing that a tokenizer would read as the end of a turn."""
    return text.replace("<|", "< |")
