"""The `localrl` command."""

import json
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from localrl import api, console
from localrl.cli import data, serving
from localrl.cli.comparisons import print_agreement, print_comparison
from localrl.cli.failures import explained
from localrl.cli.options import AsJson, EndpointKey, EndpointModel, Overrides, RecipeArgument
from localrl.cli.tables import print_builds, print_checkup, print_dry_run, print_plan, print_rounds, print_scores
from localrl.errors import CheckError
from localrl.recipe.stages import undoing
from localrl.report.writing import NAME as REPORT

app = typer.Typer(
    help="Make a small open model a better agent: QLoRA SFT, cost-aware GRPO, evaluation and export.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")

Result = dict[str, Any]


@app.command()
def run(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: runs/ and the recipe's name.")] = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Run every stage at a small size, in minutes.")] = False,
) -> None:
    """Run every stage of a recipe. The same command again resumes."""
    _show(lambda: api.run(recipe, overrides or (), out, smoke=smoke), _print_run, resumable=True)


@app.command()
def recipes() -> None:
    """List the bundled recipes."""
    known = api.recipes()
    for name, description in known.items():
        console.show(f"{name:{max(map(len, known))}}  {description}")


@app.command()
def init(
    recipe: RecipeArgument, folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put it.")]
) -> None:
    """Copy a recipe, with the files that it names, for editing."""
    with explained():
        path = api.init(recipe, folder)
    console.show(f"Edit {path}, then: localrl run {shlex.quote(str(path))}")


@app.command()
def check(recipe: RecipeArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Play a few episodes with no model, call the rewards, and show the prompt. Your tools really run."""
    with explained(), redirect_stdout(sys.stderr):  # The user's rewards may print.
        result = api.check(recipe, overrides or ())
    (_print_json if as_json else print_dry_run)(result)
    raise typer.Exit(0 if result["ok"] else 1)


@app.command()
def plan(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    vram: Annotated[
        float | None, typer.Option(metavar="GIB", help="The GPU's memory. Default: what is free, or 24 with no GPU.")
    ] = None,
    measure: Annotated[
        bool | None,
        typer.Option(help="Time this machine, to estimate GRPO's hours. Default: on a GPU, with no --vram."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the memory, disk and time that a recipe needs, before any weights are downloaded."""
    _show(lambda: api.plan(recipe, overrides or (), vram, measure=measure), _print_json if as_json else print_plan)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check this machine with a tiny model, on every back end. Paste the result into a bug report."""
    with explained():
        report = api.doctor()
    (_print_json if as_json else print_checkup)(report)
    raise typer.Exit(0 if report["ok"] else 1)


@app.command("eval")
def evaluate(
    target: Annotated[str, typer.Argument(help="A run, an adapter, a model, a GGUF file or an endpoint's address.")],
    overrides: Overrides = None,
    recipe: Annotated[
        str | None, typer.Option(help="A recipe or a run to play with. Default: the target's own.")
    ] = None,
    model: EndpointModel = None,
    api_key_env: EndpointKey = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="TARGET", help="Another model to compare with. It can be repeated.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A comparison's folder. Default: RUN/comparison.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on held-out tasks, or compare models and harnesses. The same comparison again resumes."""
    _show(
        lambda: api.evaluate(
            target, overrides or (), recipe=recipe, model=model, api_key_env=api_key_env, against=against or (), out=out
        ),
        _print_json if as_json else _print_evaluation,
    )


@app.command()
def export(
    target: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or a PEFT adapter folder.")],
    overrides: Overrides = None,
    to: Annotated[
        list[str] | None,
        typer.Option(
            help="Builds, with commas: merged, gguf, f16, q8_0, q6_k, q5_k_m, q4_k_m, ollama, fp8, or a file."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder for the builds. Default: RUN/export.")] = None,
    play: Annotated[int | None, typer.Option(metavar="N", help="Play this many tasks with each build.")] = None,
    register: Annotated[str | None, typer.Option(metavar="NAME", help="Add the model to a running Ollama.")] = None,
    push: Annotated[str | None, typer.Option(metavar="REPO", help="Push to the Hugging Face Hub.")] = None,
    recipe: Annotated[str | None, typer.Option(help="The harness of an adapter that is outside a run.")] = None,
    check_only: Annotated[bool, typer.Option("--check-only", help="Check the builds again, and make none.")] = False,
    as_json: AsJson = False,
) -> None:
    """Build GGUF, Ollama and FP8 exports, and check that each is the trained model."""
    names = None if to is None else [name.strip() for group in to for name in group.split(",") if name.strip()]
    flags = {"to": names, "play": play, "ollama_name": register, "hub_repo": push}
    changes = [f"export.{key}={json.dumps(value)}" for key, value in flags.items() if value is not None]
    _show(
        lambda: api.export_model(target, [*(overrides or ()), *changes], out, recipe=recipe, check_only=check_only),
        _print_json if as_json else lambda result: print_builds(result["builds"], Path(result["path"])),
    )


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run folder. Several are compared.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page. Default: report.html in the first run's folder.")
    ] = None,
) -> None:
    """Write one offline HTML page of scores, curves, episodes and what went wrong. The run may be going."""
    with explained():
        written = api.write_report(runs, out)
    for name, problems in written.problems.items():
        for problem in problems:
            console.warn(f"{name}: {problem}.")
    console.show(f"Report: {written.path}")


app.command()(serving.serve)
app.command()(serving.chat)


@app.command()
def improve(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    rounds: Annotated[int, typer.Option(metavar="N", help="Rounds in all, with those that the folder has.")] = 1,
    out: Annotated[Path | None, typer.Option(help="The folder. Default: runs/ and the recipe's name.")] = None,
    as_json: AsJson = False,
) -> None:
    """Learn from use, round after round, and keep a new model only if it is better. The same command again resumes."""
    _show(
        lambda: api.improve_model(recipe, overrides or (), out, rounds=rounds),
        _print_json if as_json else _print_improvement,
        resumable=True,
    )


def _show(work: Callable[[], Result], printer: Callable[[Result], None], resumable: bool = False) -> None:
    """Results are printed even where a build has failed its check."""
    results = []
    try:
        with explained(resumable):
            try:
                results.append(work())
            except CheckError as failure:
                results.append(failure.result)
                raise
    finally:
        for result in results:
            printer(result)


def _print_evaluation(result: Result) -> None:
    if "comparison" in result:
        print_comparison(result["comparison"])
    else:
        print_scores(result)


def _print_run(summary: Result) -> None:
    if summary["eval"]:
        print_scores(summary["eval"])
    for stage, outcome in summary.get("validation", {}).items():
        if outcome["undone"]:
            console.show(undoing(stage, outcome))
    if "kl_after" in summary.get("distill", ()):
        console.show(
            "Held-out KL from the teacher: {kl_before:.3f} before, {kl_after:.3f} after.".format(**summary["distill"])
        )
    if "verifier" in summary:
        print_agreement(summary["verifier"])
    if "comparison" in summary:
        print_comparison(summary["comparison"])
    if "export" in summary:
        print_builds(summary["export"]["builds"], Path(summary["path"], "export"))
    _print_report(summary)
    console.show(f"Run folder: {summary['path']}")


def _print_report(result: Result) -> None:
    if (page := Path(result["path"], REPORT)).is_file():
        console.show(f"Report: {page}")


def _print_improvement(result: Result) -> None:
    print_rounds(result)
    best = Path(result["path"], result["best"])
    if "export" in result:
        print_builds(result["export"]["builds"], best / "export")
    _print_report(result)
    console.show(f"The best model: {best}")


def _print_json(result: Result) -> None:
    console.show(json.dumps(result, indent=2))
