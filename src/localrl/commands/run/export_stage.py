"""A run's last stage: its trained model's log-probs, and its builds."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localrl import console
from localrl.commands.export import export_source
from localrl.commands.run.stage import Stage, planned_adapters
from localrl.data.corpus import Corpus
from localrl.errors import CheckError
from localrl.export import manifest as manifest
from localrl.export.plan import ExportPlan
from localrl.files import require_claimable
from localrl.isolation import isolated
from localrl.recipe.export import ExportSettings
from localrl.recipe.schema import Recipe
from localrl.runs.folder import RunFolder
from localrl.runtime.loading import Runtime

if TYPE_CHECKING:
    from localrl.export.source import ExportSource


class ExportStage(Stage[ExportSettings | None]):
    """Builds and checks the exports of the run's last adapter."""

    def __post_init__(self) -> None:
        recipe = self.runtime.recipe
        self._adapter = [Path(recipe.model.adapter or ""), *planned_adapters(recipe, self.folder).values()][-1]
        self._plan = ExportPlan(self.settings) if self.settings else None

    def check(self) -> None:
        if self._plan is None:
            return
        require_claimable(self.folder.export, manifest.NAME, "export")
        if repository := self._plan.repository:
            repository.require_model(self._source().identity if self._adapter.is_dir() else None)
        if not self.folder.export.exists():
            model = self.runtime.recipe.model.name
            self._plan.require_support(model, self.runtime.chat)
            self._plan.require_disk(model, self.folder.export, self._plan.presets)

    def run(self) -> None:
        """The trained model's log-probs are saved even with no export, for a later one to be checked against."""
        from localrl.export.check.reference import reference_of

        runtime, folder = self.runtime, self.folder
        if not runtime.recipe.model.adapter and folder.trained_stages() == folder.undone_stages():
            if self.settings:
                console.warn(f"No training did better than {runtime.recipe.model.name} itself, so nothing is exported.")
            return
        source = self._source()

        @contextmanager
        def running(adapted: bool) -> Iterator[Any]:
            with runtime.running(self._adapter if adapted else None) as policy, policy.autocast():
                yield policy.model

        if source.reference:
            reference_of(source, running, source.reference)
        if self._plan is None:
            return
        runtime.unload()
        try:
            with folder.timed("export"):
                if "unsloth" in sys.modules:  # It has patched the classes that the builds are checked with.
                    result = isolated(_build_apart, runtime.recipe, runtime.uses_tools, folder.path)
                else:
                    result = self.build()
        except CheckError as failure:
            raise CheckError(str(failure), self._record(failure.result)) from None
        self._record(result)

    def build(self) -> dict[str, Any]:
        from localrl.export.exporter import export

        assert self._plan
        source = replace(self._source(), recipe_name=str(self.folder.path))
        return export(source, self._plan, self.folder.export, wait=True)

    def _source(self) -> "ExportSource":
        return export_source(self.runtime, self._adapter, self.folder, self.experience(), self.data)

    def _record(self, result: dict[str, Any]) -> dict[str, Any]:
        with self.folder.editing_summary() as summary:
            summary.export = {"builds": result["builds"]}
        return summary.as_dict() | {"path": str(self.folder.path)}


def _build_apart(recipe: Recipe, uses_tools: bool, run: Path) -> dict[str, Any]:
    with Runtime(recipe, uses_tools) as runtime:
        return ExportStage("export", recipe.export, runtime, RunFolder(run), Corpus(recipe.sft)).build()
