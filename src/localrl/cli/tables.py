"""The table of scores."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_NAMES = {"base": "base", "start": "start", "sft": "SFT", "grpo": "GRPO", "merged": "merged"}


def print_scores(scores: dict[str, Any]) -> None:
    table = Table("split", "model", box=box.SIMPLE_HEAD, caption="Calls and tokens are means for an episode.")
    for title in ("tasks", "success", "95% interval", "harness calls", "tokens"):
        table.add_column(title, justify="right")
    for split in next(iter(scores.values()))["splits"]:
        for name in filter(scores.__contains__, _NAMES):
            score = scores[name]["splits"][split]
            table.add_row(
                split,
                _NAMES[name],
                str(score["episodes"]),
                f"{score['success']:.1%}",
                "{:.1%} to {:.1%}".format(*score["interval"]),
                f"{score['harness_calls']:.2f}",
                f"{score['tokens']:.0f}",
            )
    Console().print(table)
