"""Reads a log of `localrl serve` as conversations.

A reply's line holds only the messages that it adds to its parent's. Each chain of them is one conversation.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from localrl.files import check_format
from localrl.rows.feedback import COLUMN, PASS_SCORE
from localrl.rows.row import Row

FORMAT = 1
MARK = "served"
"""The key that says what a line is: a `reply`, `feedback` or an `error`."""
Line = dict[str, Any]


def is_log_line(value: Any) -> bool:
    return isinstance(value, dict) and {"format", MARK, "time"} <= value.keys()


def conversations_in(rows: Iterable[Row]) -> Iterator[Row]:
    """Each is numbered by its last reply's line."""
    replies: dict[str, Row] = {}
    feedback: dict[str, Line] = {}
    for row in rows:
        if row.problem or not is_log_line(row.value) or "id" not in row.value:
            yield replace(row, value=None, problem=f"it is no whole line of the log ({row.problem or 'other keys'})")
        elif check_format(row.value, FORMAT, row.file)[MARK] == "reply":
            replies[row.value["id"]] = row
        elif row.value[MARK] == "feedback":
            feedback[row.value["id"]] = feedback.get(row.value["id"], {}) | row.value
    inherited: dict[str, Line] = {}
    for id, row in reversed(replies.items()):  # A client that edits its history breaks one turn into several chains.
        if (said := feedback.get(id) or inherited.get(id)) and (previous := row.value.get("previous")):
            inherited.setdefault(previous, said)
    parents = {row.value.get("parent") for row in replies.values()}
    leaves = {id: row for id, row in replies.items() if id not in parents}
    feedback = {id: said for id, said in inherited.items() if id in leaves} | feedback
    for row in leaves.values():
        try:
            chain = [row.value]
            while (parent := chain[-1]["parent"]) and len(chain) <= len(replies):
                chain.append(replies[parent].value)
            yield replace(row, value=_conversation(chain[::-1], feedback))
        except (KeyError, TypeError, IndexError):
            yield replace(row, value=None, problem="a line of its conversation is missing or damaged")


def _conversation(chain: list[Line], feedback: dict[str, Line]) -> dict[str, Any]:
    """Only what the pool wrote is learned. Feedback on a reply holds for its whole user turn.

    Later feedback on that turn replaces it, but does not make a reply that failed into one to learn.
    """
    messages = [message for line in chain for message in line["messages"]]
    turns: dict[int, Line] = {}
    kind = ""
    for line in chain:
        said = feedback.get(line["id"], {})
        turn = turns.setdefault(line["turn"], {"start": line["turn"]})
        turn |= {name: line[name] for name in ("tier", "demand", "features")}
        turn |= {"score": said["score"]} if "score" in said else {}
        kind = said.get("kind") or line.get("kind") or kind
    learned: set[int] = set()
    for line in chain:
        own, final = feedback.get(line["id"], {}).get("score", 1), turns[line["turn"]].get("score", 1)
        learned.update(() if own < PASS_SCORE <= final else line["learned"])
    labels = {
        "id": chain[-1]["id"],
        "kind": kind,
        "demand": max(turn["demand"] for turn in turns.values()),
        "cut_off": [line["length"] - 1 for line in chain if line["finish_reason"] == "length"],
        "turns": list(turns.values()),
        "prompts": {index: prompt for line in chain for index, prompt in line.get("prompts", {}).items()},
    }
    weighted = [
        message | {"weight": 0} if message["role"] == "assistant" and index not in learned else message
        for index, message in enumerate(messages)
    ]
    return {"messages": weighted, "tools": chain[0]["tools"], COLUMN: labels}
