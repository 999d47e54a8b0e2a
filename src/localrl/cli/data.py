"""`localrl data`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from localrl import api, console
from localrl.cli.failures import explained
from localrl.cli.options import AsJson, Overrides

app = typer.Typer(help="Check, convert, show and gate training data.", no_args_is_help=True)

Source = Annotated[
    str, typer.Argument(metavar="FILE", help="JSON, JSONL, CSV or Parquet; a folder; or a hub data set.")
]
RecipeName = Annotated[str | None, typer.Option(help="A recipe, for its model and its context length.")]
ModelName = Annotated[str | None, typer.Option(help="A model, for its chat template.")]
_MOST_NAMED = 20


@app.command()
def check(source: Source, recipe: RecipeName = None, model: ModelName = None, as_json: AsJson = False) -> None:
    """Read every row, and name the bad ones. With a recipe or a model, count what is too long."""
    with explained():
        report = api.check_data(source, recipe=recipe, model=model)
    _finish(report, as_json)


@app.command()
def convert(
    source: Source, out: Annotated[Path, typer.Option(help="The JSONL file to write.")], as_json: AsJson = False
) -> None:
    """Write the good rows as OpenAI-style messages and tools, and name the bad ones."""
    with explained():
        report = api.convert_data(source, out)
    console.say(f"Wrote {report['conversations']} conversations to {out}.")
    _finish(report, as_json)


@app.command()
def show(
    source: Source,
    row: Annotated[int | None, typer.Option(min=1, help="Its number. Default: the first good one.")] = None,
    recipe: RecipeName = None,
    model: ModelName = None,
) -> None:
    """Print an example as the model reads it, with what is learned in green."""
    with explained():
        from localrl.commands import data as inspecting

        example = inspecting.show(source, row, recipe, model)
    screen = Console(soft_wrap=True)
    coloured = screen.color_system and not screen.no_color
    title = console.plain(example["title"])
    opening, closing = ("", "") if coloured else ("⟦", "⟧")
    screen.print(Text(f"{title}. What is learned is {'green' if coloured else 'in ⟦ ⟧'}.", "bold"))
    for number, pieces in enumerate(example["sequences"], 1):
        screen.print(Text(f"\nSequence {number} of {len(example['sequences'])}", "bold"))
        styled = [
            (f"{opening}{console.plain(t)}{closing}", "green") if learned else (console.plain(t), "dim")
            for t, learned in pieces
        ]
        screen.print(Text.assemble(*styled))
    for warning in example["warnings"]:
        console.warn(warning)


@app.command()
def gate(
    source: Source,
    out: Annotated[Path, typer.Option(help="The folder for what is kept, and for every verdict.")],
    overrides: Overrides = None,
    recipe: Annotated[str | None, typer.Option(help="A recipe or a run, for its gates and evaluation tasks.")] = None,
    keep_out: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Evaluation prompts to keep out. It can be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Remove duplicates and evaluation tasks, then check each conversation's structure and meaning, and label it."""
    with explained():
        report = api.gate_data(source, out, overrides or (), recipe=recipe, keep_out=keep_out or ())
    out = Path(report["path"])
    rejected = ", ".join(f"{name} {count}" for name, count in report["rejected_by"].items())
    lines = [
        f"Kept {report['kept']} of {report['rows']} rows, in {out / 'kept.jsonl'}.",
        f"Rejected, by gate: {rejected}. The reasons are in {out / 'verdicts.jsonl'}.",
        *["No evaluation tasks were looked for. Name them with --recipe or --keep-out."]
        * (not report["evaluation_tasks"]),
        *["There was no judge, so instructions and evidence were not evaluated."] * (not report["judge"]),
    ]
    console.show(json.dumps(report, indent=2) if as_json else "\n".join(lines))


@app.command()
def router(
    logs: Annotated[str, typer.Argument(metavar="LOGS", help="A log of `localrl serve`, or a folder of them.")],
    out: Annotated[Path, typer.Option(help="The file to write, for serve.router.")],
    as_json: AsJson = False,
) -> None:
    """Refit the router's predictor to the feedback in served logs."""
    with explained():
        report = api.fit_router(logs, out)
    lines = [f"Fitted to {report['turns']} turns. To use it: serve.router={out}"]
    if report["log_loss"]:
        lines.append(
            "Log loss on a held-out fifth: {fitted:.3f}, against {shipped:.3f} as shipped.".format(**report["log_loss"])
        )
    console.show(json.dumps(report, indent=2) if as_json else "\n".join(lines))


def _finish(report: dict[str, Any], as_json: bool) -> None:
    console.show(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    raise typer.Exit(2 if report["rejected"] else 0)


def _lines(report: dict[str, Any]) -> list[str]:
    rejected = report["rejected"]
    lines = [
        f"{report['conversations']} conversations ({', '.join(report['formats']) or 'no known format'}), with "
        f"{report['replies']} replies to learn, {report['tool_calls']} tool calls and {report['reasoning']} thoughts."
    ]
    if lengths := report.get("lengths"):
        lines.append(f"{lengths['tokens']} tokens, of which {lengths['learned_tokens']} are learned.")
    lines += [*report.get("warnings", ()), *(f"Note, {note}: {count}." for note, count in report["notes"].items())]
    lines += [f"{len(rejected)} rows cannot be used:"] if rejected else []
    lines += [f"  {row['file']}, row {row['row']}: {row['reason']}." for row in rejected[:_MOST_NAMED]]
    return lines + ["  --json lists them all."] * (len(rejected) > _MOST_NAMED)
