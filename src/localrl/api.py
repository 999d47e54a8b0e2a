"""What the commands do, as functions. Bad input raises `InputError`, and an explained failure `RunError`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from localrl.recipe.lookup import bundled, find
from localrl.report.result import Report

# The rest is imported on use: `import localrl` is part of every command's and every environment worker's start.


def run(
    recipe: str | Path, overrides: Sequence[str] = (), out: str | Path | None = None, *, smoke: bool = False
) -> dict[str, Any]:
    """Runs or resumes a recipe in the folder `out`, and returns its summary, with the folder under `path`.

    `smoke` runs every stage at a small size, by default in a folder of its own.
    """
    from localrl.commands.run.pipeline import run_recipe, smoke_run
    from localrl.recipe.loading import load_recipe

    loaded = load_recipe(recipe, _as_list(overrides))
    folder = Path(out).expanduser() if out else _default_folder(find("recipes", str(recipe)))
    if smoke and not out:
        folder = Path(f"{folder if folder.name else folder.resolve()}-smoke")
    summary = smoke_run(loaded, folder) if smoke else run_recipe(loaded, folder, name_problems=True)
    return summary | {"path": str(folder)}


def plan(
    recipe: str | Path, overrides: Sequence[str] = (), vram: float | None = None, *, measure: bool | None = None
) -> dict[str, Any]:
    """The memory and disk that a recipe needs, on a GPU of `vram` GiB. It reads none of the model's weights.

    `night` has GRPO's episodes and hours, from a short measurement. By default only a GPU is measured.
    `support` has, for each feature and build, why the model will not get it, or None.
    """
    from localrl.recipe.loading import load_recipe

    loaded = load_recipe(recipe, _as_list(overrides))
    from localrl.commands.plan.night import estimate_night
    from localrl.commands.plan.support import support_of
    from localrl.memory_plan.plan import plan_recipe

    return plan_recipe(loaded, vram) | {
        "support": support_of(loaded.model, loaded.agent, loaded.export.converter if loaded.export else None),
        "night": estimate_night(loaded, vram is None, measure),
    }


def check(recipe: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Plays a few `episodes` with no model, calls the rewards, and lists `problems`. It is `ok` if there are none."""
    from localrl.recipe.loading import load_recipe

    loaded = load_recipe(recipe, _as_list(overrides))
    from localrl.commands.check.dry_run import check_recipe

    return check_recipe(loaded)


def doctor() -> dict[str, Any]:
    """Describes this machine, and takes a tiny model through every stage on each back end. It uses no network."""
    from localrl.commands.doctor.report import examine

    return examine()


def evaluate(
    target: str | Path,
    overrides: Sequence[str] = (),
    *,
    recipe: str | Path | None = None,
    model: str | None = None,
    api_key_env: str | None = None,
    against: Sequence[str | Path] = (),
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Scores a run, an adapter, a model, a GGUF file or an endpoint, by model as in a summary's `eval`.

    What is in a run or an export uses its recipe. Anything else uses `recipe`, which may be a run.

    With `against`, `out`, `eval.harnesses`, `eval.runs` or `eval.ablate`, it returns a `comparison` instead.
    """
    from localrl.commands.evaluate import score_target
    from localrl.runtime.targets import resolve_target

    name = str(recipe) if recipe else None
    return score_target(
        resolve_target(str(target), model, api_key_env), _as_list(overrides), name, _names(against), _path(out)
    )


def export_model(
    target: str | Path,
    overrides: Sequence[str] = (),
    out: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    check_only: bool = False,
) -> dict[str, Any]:
    """Builds and checks the exports of a run or an adapter. Returns their folder's `path`, and the `builds`.

    If a build fails its check, it raises `CheckError`, whose `result` holds the same.
    """
    from localrl.commands.export import export_target

    return export_target(str(target), _as_list(overrides), _path(out), str(recipe) if recipe else None, check_only)


def write_report(runs: str | Path | Sequence[str | Path], out: str | Path | None = None) -> Report:
    """Writes one offline page about a run, or comparing several: by default, `report.html` in the first one's folder.

    The result has the page's `path` and each run's `problems`, and a notebook shows it. A run may be going.
    """
    from localrl.report.writing import write

    return write([Path(name).expanduser() for name in _names(runs)], _path(out))


def serve_model(
    target: str | Path,
    overrides: Sequence[str] = (),
    *,
    recipe: str | Path | None = None,
    model: str | None = None,
    api_key_env: str | None = None,
    workspace: str | Path | None = None,
    log: str | Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    client_key_env: str | None = None,
) -> None:
    """Serves a run, a model, a GGUF file or an endpoint with its harness, until it is interrupted."""
    from localrl.commands import serve as serving
    from localrl.runtime.targets import resolve_target

    served, name = resolve_target(str(target), model, api_key_env), str(recipe) if recipe else None
    serving.serve(served, _as_list(overrides), name, _path(workspace), _path(log), (host, port), client_key_env)


def improve_model(
    recipe: str | Path, overrides: Sequence[str] = (), out: str | Path | None = None, *, rounds: int = 1
) -> dict[str, Any]:
    """Runs or resumes rounds of learning from use. Returns each under `rounds`, and the `best` run within `path`."""
    from localrl.recipe.loading import load_recipe

    loaded = load_recipe(recipe, _as_list(overrides))
    from localrl.commands.improve import rounds as loop

    folder = _path(out) or _default_folder(find("recipes", str(recipe)), resumed=False)
    return loop.improve(loaded, rounds, folder)


def gate_data(
    source: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    recipe: str | Path | None = None,
    keep_out: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """Writes what passes the quality gates, and every verdict, in the folder `out`. Returns the counts.

    The evaluation tasks to keep out are those of `recipe`, and the prompts in the files `keep_out`.
    """
    from localrl.commands.gate import gate

    return gate(
        str(source), Path(out).expanduser(), _as_list(overrides), str(recipe) if recipe else None, _names(keep_out)
    )


def fit_router(logs: str | Path, out: str | Path) -> dict[str, Any]:
    """Fits the router's predictor to the feedback in some logs, and writes it for `serve.router`."""
    from localrl.data import routing

    return routing.fit_router(str(logs), Path(out).expanduser())


def check_data(source: str | Path, *, recipe: str | Path | None = None, model: str | None = None) -> dict[str, Any]:
    """Reads every row of a file, a folder or a hub data set. Bad rows are listed under `rejected`.

    With a recipe or a model, it also renders each one, and counts what is too long under `lengths`.
    """
    from localrl.commands.data import check

    return check(str(source), str(recipe) if recipe else None, model)


def convert_data(source: str | Path, out: str | Path) -> dict[str, Any]:
    """Writes the good rows as JSONL with OpenAI-style `messages` and `tools`, and returns what `check_data` would."""
    from localrl.commands.data import convert

    return convert(str(source), Path(out).expanduser())


def trl_arguments(recipe: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """A recipe's tasks, harness and rewards, as `train_dataset`, `environment_factory` and `reward_funcs` for TRL."""
    from localrl.commands.trl_bridge import Bridge
    from localrl.recipe.loading import load_recipe

    return Bridge(load_recipe(recipe, [*_as_list(overrides), "agent.actions=tools"])).arguments()


def recipes() -> dict[str, str]:
    """The bundled recipes' names, with a line about each."""
    files = bundled("recipes").items()
    return {name: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for name, path in files}


def init(recipe: str | Path, folder: str | Path) -> Path:
    """Copies a recipe and the files that it names into a folder, and returns the copy's path."""
    from localrl.recipe.copying import copy_recipe

    return copy_recipe(str(recipe), Path(folder).expanduser())


def _as_list(overrides: Sequence[str]) -> list[str]:
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _names(names: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(names)] if isinstance(names, str | Path) else [str(name) for name in names]


def _path(name: str | Path | None) -> Path | None:
    return Path(name).expanduser() if name else None


def _default_folder(recipe: Path, resumed: bool = True) -> Path:
    from localrl.runs.folder import RunFolder

    if recipe.name != "recipe.yaml":
        return Path("runs", recipe.stem)
    if RunFolder(recipe.parent).exists():
        return recipe.parent if resumed else Path(f"{recipe.resolve().parent}-improved")
    return Path("runs", recipe.resolve().parent.name)
