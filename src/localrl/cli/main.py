"""The `localrl` command."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from localrl import api
from localrl.cli.failures import explained
from localrl.cli.tables import print_scores

app = typer.Typer(
    help="Make a small open model a better agent: QLoRA SFT, cost-aware GRPO, evaluation and export.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A bundled recipe's name, or a YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as grpo.steps=20.")
]


@app.command()
def run(
    recipe: RecipeName,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: runs/ and the recipe's name.")] = None,
) -> None:
    """Run every stage of a recipe. The same command again resumes."""
    with explained(resumable=True):
        summary = api.run(recipe, overrides or (), out)
    if summary["eval"]:
        print_scores(summary["eval"])
    print(f"Run folder: {summary['path']}")
    if gguf := summary.get("export", {}).get("gguf"):
        print(f"GGUF: {Path(summary['path'], gguf)}")


@app.command()
def recipes() -> None:
    """List the bundled recipes."""
    known = api.recipes()
    for name, description in known.items():
        print(f"{name:{max(map(len, known))}}  {description}")


@app.command()
def init(recipe: RecipeName, folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put it.")]) -> None:
    """Copy a recipe, with the files that it names, for editing."""
    with explained():
        path = api.init(recipe, folder)
    print(f"Edit {path}, then: localrl run {shlex.quote(str(path))}")


@app.command("eval")
def evaluate(
    target: Annotated[str, typer.Argument(help="A run folder, an adapter folder, or a model's name or folder.")],
    overrides: Overrides = None,
    recipe: Annotated[str | None, typer.Option(help="For a target outside a run. Default: quickstart.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Score a run, an adapter or a model on held-out tasks. Nothing is written."""
    with explained():
        scores = api.evaluate(target, overrides or (), recipe)
    if as_json:
        print(json.dumps(scores, indent=2))
    else:
        print_scores(scores)
