"""A run's last stage: its trained model's log-probs, and its builds."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localrl.data.corpus import Corpus
from localrl.errors import CheckError
from localrl.export import manifest as manifest
from localrl.export.plan import ExportPlan
from localrl.files import require_claimable
from localrl.isolation import isolated
from localrl.recipe.schema import Recipe
from localrl.runs.folder import RunFolder
from localrl.runtime.workbench import Workbench

if TYPE_CHECKING:
    from localrl.export.source import ExportSource


class ExportStage:
    def __init__(self, bench: Workbench, folder: RunFolder, adapter: Path, data: Corpus) -> None:
        self._bench, self._folder, self._adapter, self._data = bench, folder, adapter, data
        self._plan = ExportPlan(bench.recipe.export) if bench.recipe.export else None

    def require_possible(self) -> None:
        if self._plan is None:
            return
        require_claimable(self._folder.export, manifest.NAME, "export")
        if repository := self._plan.repository:
            repository.require_model(self._subject().identity if self._adapter.is_dir() else None)
        if not self._folder.export.exists():
            model = self._bench.recipe.model.name
            self._plan.require_support(model, self._bench.chat)
            self._plan.require_disk(model, self._folder.export, self._plan.presets)

    def run(self) -> None:
        """The trained model's log-probs are saved even with no export, for a later one to be checked against."""
        from localrl.export.check.reference import reference_of

        bench, folder = self._bench, self._folder
        subject = self._subject()

        @contextmanager
        def running(adapted: bool) -> Iterator[Any]:
            with bench.running(self._adapter if adapted else None) as policy, policy.autocast():
                yield policy.model

        if subject.reference:
            reference_of(subject, running, subject.reference)
        if self._plan is None:
            return
        bench.unload()
        try:
            with folder.timed("export"):
                if "unsloth" in sys.modules:  # It has patched the classes that the builds are checked with.
                    result = isolated(_build_apart, bench.recipe, bench.uses_tools, folder.path, self._adapter)
                else:
                    result = self.build()
        except CheckError as failure:
            raise CheckError(str(failure), self._record(failure.result)) from None
        self._record(result)

    def build(self) -> dict[str, Any]:
        from localrl.export.exporter import export

        assert self._plan
        subject = replace(self._subject(), recipe_name=str(self._folder.path))
        return export(subject, self._plan, self._folder.export, wait=True)

    def _subject(self) -> "ExportSource":
        return self._bench.subject(self._adapter, self._folder, self._bench.experience_in(self._folder), self._data)

    def _record(self, result: dict[str, Any]) -> dict[str, Any]:
        with self._folder.editing_summary() as summary:
            summary["export"] = {"builds": result["builds"]}
        return summary | {"path": str(self._folder.path)}


def _build_apart(recipe: Recipe, uses_tools: bool, run: Path, adapter: Path) -> dict[str, Any]:
    with closing(Workbench(recipe, uses_tools)) as bench:
        return ExportStage(bench, RunFolder(run), adapter, Corpus(recipe.sft)).build()
