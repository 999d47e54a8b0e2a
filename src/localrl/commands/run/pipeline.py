"""Runs a recipe's stages in order: first every check, and then each stage that the run folder has no result of."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localrl import console
from localrl.commands.run.eval_stage import EvalStage
from localrl.commands.run.export_stage import ExportStage
from localrl.commands.run.prompt_form import with_prompt_form
from localrl.commands.run.stage import Stage, planned_adapters
from localrl.commands.run.training import DistillStage, GrpoStage, SftStage, VerifierStage
from localrl.data.corpus import Corpus, any_tools
from localrl.errors import CheckError, InputError, RunError
from localrl.models.source import require_plain_lora
from localrl.recipe.grpo import GrpoSettings
from localrl.recipe.schema import Recipe
from localrl.recipe.smoke import smoke_recipe
from localrl.recipe.stages import STAGES, TRAINING_STAGES
from localrl.report.writing import write_or_warn
from localrl.runs.folder import RunFolder
from localrl.runs.logs import read_metrics
from localrl.runs.trackers import require_trackers
from localrl.runtime.loading import Runtime
from localrl.runtime.targets import require_known_base

if TYPE_CHECKING:
    from localrl.train.grpo.distributed import ProcessGroup

_CLASSES: tuple[type[Stage[Any]], ...] = (SftStage, DistillStage, GrpoStage, VerifierStage, EvalStage, ExportStage)
"""One for each of `STAGES`."""
_PATIENCE_AT_FIRST = 20
"""Seconds to wait for a server, while someone is still watching."""
_PROCESSES = int(os.environ.get("WORLD_SIZE") or 1)
"""Read once, as joining the others clears it."""


def run_recipe(recipe: Recipe, out: Path, home: Path | None = None, *, name_problems: bool = False) -> dict[str, Any]:
    """Returns the summary. `home` is a folder of several runs that this is one of.

    `name_problems` warns of what the report finds wrong, which is no news in a smoke run or a check.
    """
    if not any(getattr(recipe, name) for name in STAGES):
        raise InputError("The recipe has no stage to run. Add an sft, grpo, eval or export section.")
    folder, processes = RunFolder(out), _processes(recipe.grpo)
    if recipe.grpo and processes and processes.rank:
        with Runtime(recipe.model_copy(update={"env": None})) as runtime:
            processes.assist(runtime.policy, recipe.grpo)
        return {"eval": {}}
    folder.require_claimable()
    require_trackers(recipe.trackers)
    data = Corpus(recipe.sft)
    uses_tools = data.uses_tools or bool(recipe.distill and any_tools(recipe.distill.data))
    recipe = with_prompt_form(recipe, uses_tools, folder)
    with Runtime(recipe, uses_tools, verifier=folder.adapter("verifier") if recipe.verifier else None) as runtime:
        stages = _stages(runtime, folder, data, processes)
        with folder.claimed(recipe, home), folder.trackers.opened(recipe.trackers):
            try:
                _run_stages(stages, runtime)
            except RunError as error:
                if not isinstance(error, CheckError):  # The builds have their own verdicts.
                    with folder.editing_summary() as summary:
                        summary.error = str(error)
                write_or_warn(out)
                raise
            write_or_warn(out, name_problems)
    return folder.summary().as_dict()


def smoke_run(recipe: Recipe, out: Path) -> dict[str, Any]:
    """Runs every stage at a small size, and warns of any part that it did not try."""
    folder = RunFolder(out)
    trained = folder.trained_stages()
    summary = run_recipe(smoke_recipe(recipe), out)
    if trained:
        console.warn(f"An earlier smoke run had done {' and '.join(trained)}. To repeat that, delete {out}.")
    steps = [row for row in read_metrics(folder.metrics) if row["stage"] == "grpo"]
    if steps and not any("grad_norm" in row for row in steps):
        console.warn("Every group was flat, as is usual after so little SFT, so no GRPO update was tried.")
    return summary


def _processes(grpo: GrpoSettings | None) -> "ProcessGroup | None":
    """The processes that `accelerate launch` has started, if there are several."""
    if _PROCESSES == 1:
        return None
    if not grpo:
        raise InputError("Only GRPO uses several processes, and the recipe has none. Run it without accelerate launch.")
    from localrl.models.devices import take_own_gpu

    take_own_gpu()
    from localrl.train.grpo.distributed import join

    return join()


def _stages(runtime: Runtime, folder: RunFolder, data: Corpus, processes: "ProcessGroup | None") -> list[Stage[Any]]:
    """The recipe's stages. Any adapter gets an export stage, which at least saves its log-probs."""
    recipe = runtime.recipe
    start, trains = recipe.model.adapter, bool(planned_adapters(recipe, folder))
    if start:
        require_plain_lora(Path(start))
        if not trains and "quantization" not in recipe.model.model_fields_set:
            require_known_base(Path(start), recipe.model.name, ())
    elif recipe.export and not trains:
        if not recipe.eval:
            raise InputError("The recipe trains nothing and names no model.adapter, so there is nothing to export.")
        console.say("Nothing is trained, so nothing will be exported.")
    return [
        stage_class(name, getattr(recipe, name), runtime, folder, data, processes)
        for name, stage_class in zip(STAGES, _CLASSES, strict=True)
        if ((start or trains) if name == "export" else getattr(recipe, name))
    ]


def _run_stages(stages: list[Stage[Any]], runtime: Runtime) -> None:
    left = {stage.name: stage for stage in stages if not stage.done()}
    if (consolidator := runtime.recipe.harness.consolidator) and consolidator.endpoint and {"sft", "grpo"} & set(left):
        runtime.auxiliary.consolidator(consolidator)
    if runtime.grader and left.keys() - {"export"}:
        runtime.grader.require_answer()
    for name in sorted(left, key=lambda name: name in ("sft", "distill")):  # These two read all their data.
        left[name].check()
    if training := [name for name in left if name in TRAINING_STAGES]:
        _require_memory(runtime, training)
    if isinstance(grpo := left.get("grpo"), GrpoStage) and (grpo.settings.server or grpo.settings.asynchronous):
        grpo.check_sampler(_PATIENCE_AT_FIRST)
    for stage in stages:
        if stage.name in left:
            stage.run()
        if stage.name == "grpo" and stage.processes:
            stage.processes.dismiss()


def _require_memory(runtime: Runtime, stages: list[str]) -> None:
    """Plans, and then tries the longest case. Only on a GPU: elsewhere, running out of memory is a kill."""
    from localrl.memory_plan.plan import require_memory
    from localrl.models.devices import pick_device
    from localrl.preflight.backends import require_backend, require_gpu_if_large
    from localrl.preflight.longest import try_longest_grpo

    require_gpu_if_large(runtime.recipe.model)
    require_backend(runtime.recipe.model)
    require_memory(runtime.recipe, stages)
    if "grpo" in stages and pick_device().type == "cuda":
        try_longest_grpo(runtime.policy)
