"""The tables of a comparison, and of a verifier's agreement with its teacher."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table

from localrl import console
from localrl.cli.tables import figure, kinds_of_calls, print_calls_by_name

Figures = dict[str, Any]
_MOST_KINDS = 8
_CALLS = {"harness_calls": "calls", "tool_calls": "tool calls"}


def print_comparison(comparison: Figures) -> None:
    cells = comparison["cells"]
    for split in dict.fromkeys(cell["split"] for cell in cells):
        own = {
            key: [row for row in comparison[key] if row["split"] == split]
            for key in ("cells", "differences", "ablation")
        }
        _print_cells(split, own["cells"])
        _print_kinds(split, own["cells"])
        calls = kinds_of_calls(own["cells"])
        _print_differences(f"{split}: paired differences", ["minus"], own["differences"], calls)
        _print_differences(f"{split}: what each action is worth", ["action"], own["ablation"], calls)
    for flip in comparison["flips"]:
        leads = ", and ".join(f"{model} is ahead under '{harness}'" for harness, model in flip["ahead"].items())
        console.show(
            f"The ranking flips on {flip['split']} tasks: {leads}." + ("" if flip["clear"] else " That may be chance.")
        )
    if not comparison["flips"] and all(len({cell[key] for cell in cells}) > 1 for key in ("model", "harness")):
        console.show("No harness changes the ranking of the models.")
    console.show(f"Comparison folder: {comparison['path']}")


def print_agreement(verifier: Figures) -> None:
    rows = []
    for name in ("before", "after"):
        for turn, own in {"all": verifier[name], **verifier[name]["by_turn"]}.items():
            shares = (
                own[key] for key in ("pair_agreement", "choice_agreement", "usual_reply_agreement", "unreadable_share")
            )
            rows.append(
                [name, turn, str(own["duels"]), figure(own["score_error"], ".2f"), *(figure(s, ".0%") for s in shares)]
            )
    figures = ["duels", "score error", "pairs", "choice", "usual reply", "unreadable"]
    _print("Agreement with the teacher, on held-out tasks", ["distilling", "turn"], figures, rows)


def _print_cells(split: str, cells: list[Figures]) -> None:
    ks = list(dict.fromkeys(["1", str(cells[0]["runs"])]))
    verifier = ["verifier_calls", "unreadable"] if any(cell["verifier_calls"] for cell in cells) else []
    failed = ["failed"] if any(cell["failed"] for cell in cells) else []
    calls = kinds_of_calls(cells)
    rows = (
        [
            *_names(cell),
            *(_rate(cell["pass"].get(k)) for k in ks),
            *(f"{cell[name]:.1f}" for name in (*calls, *verifier)),
            figure(cell["tokens"], ".0f"),
            *(str(cell[name]) for name in failed),
        ]
        for cell in cells
    )
    figures = [*(f"Pass@{k}, %" for k in ks), *(_CALLS[name] for name in calls)]
    figures += [*(["verdicts", "unread"] if verifier else []), "tokens", *failed]
    title = f"{split}: {cells[0]['pass']['1']['tasks']} tasks, with 95% intervals, and means for an episode"
    _print(title, ["model", "harness"], figures, rows)
    for cell in cells:
        print_calls_by_name(", ".join(_names(cell)), cell)


def _print_kinds(split: str, cells: list[Figures]) -> None:
    """The commonest. The JSON has all."""
    counts = {kind: own["tasks"] for cell in cells for kind, own in cell["kinds"].items()}
    kinds = sorted(sorted(counts, key=lambda kind: -counts[kind])[:_MOST_KINDS])
    rows = ([*_names(c), *(figure(c["kinds"].get(k, {}).get("success"), ".0%") for k in kinds)] for c in cells)
    if len(kinds) > 1:
        _print(f"{split}: Pass@1 by kind of task", ["model", "harness"], [f"{k} ({counts[k]})" for k in kinds], rows)


def _print_differences(title: str, column: list[str], differences: list[Figures], calls: list[str]) -> None:
    rows = []
    for row in differences:
        other = row.get("action") or next(name for key, name in row["minus"].items() if name != row[key])
        success, tokens = (row[name] or {} for name in ("success", "tokens"))
        points = (
            "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * x for x in (success["mean"], *success["interval"])))
            if success
            else "-"
        )
        costs = [figure((row[name] or {}).get("mean"), "+.1f") for name in calls] + [figure(tokens.get("mean"), "+.0f")]
        rows.append([*_names(row), other, points, "yes" if row["clear"] else "", *costs])
    if rows:
        figures = ["Pass@1, points", "clear", *(_CALLS[name] for name in calls), "tokens"]
        _print(title, ["model", "harness", *column], figures, rows)


def _names(row: Figures) -> list[str]:
    return [row["model"], row["harness"]]


def _rate(rate: Figures | None) -> str:
    return "{:.1f} ({:.0f} to {:.0f})".format(*(100 * x for x in (rate["success"], *rate["interval"]))) if rate else "-"


def _print(title: str, names: list[str], figures: list[str], rows: Iterable[Sequence[str]]) -> None:
    """Names are the user's text, so they are neither read as markup nor cut."""
    columns = [Column(name, overflow="fold") for name in names]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    console.show(table)
