"""Makes builds in a hidden folder, checks each, and moves into place only those that do not fail."""

from functools import cached_property
from pathlib import Path
from typing import Any

from localrl import console
from localrl.errors import CheckError, InputError
from localrl.export import card, hub, ledger
from localrl.export.adapted import Adapted
from localrl.export.builder import Builder
from localrl.export.check.builds import check_build
from localrl.export.check.findings import Findings
from localrl.export.check.recording import reference_of
from localrl.export.check.reference import Reference
from localrl.export.ledger import Entry, Ledger
from localrl.export.ollama import server
from localrl.export.plan import ExportPlan
from localrl.export.presets import Preset
from localrl.export.subject import Subject, fingerprint
from localrl.files import claimed, publish, remove


def export(subject: Subject, plan: ExportPlan, folder: Path, check_only: bool = False) -> dict[str, Any]:
    """Returns the entries of `check.json` that were asked for, under `builds`. Raises `CheckError` if any failed."""
    plan.require_family(subject.chat)
    with claimed(folder, ledger.NAME, "export"):
        exporter = _Exporter(subject, plan, folder)
        try:
            builds = exporter.recheck() if check_only else exporter.build()
        finally:
            exporter.clean()
        present = [entry for entry in exporter.ledger.builds if entry["path"] and entry["ok"] is not False]
        current = [entry for entry in present if entry["model"] == subject.identity]
        if stale := [entry["path"] for entry in present if entry not in current]:
            console.warn(f"These builds in {folder} are of an earlier adapter: {', '.join(stale)}.")
        if current:
            card.write_card(subject, current, folder)
        result = {"path": str(folder), "builds": builds}
        if failed := [f"{e['name']} failed the check. {' '.join(e['problems'])}" for e in builds if e["ok"] is False]:
            fate = [] if check_only else ["What failed was not kept. To keep it unchecked, add export.check=false."]
            raise CheckError("\n".join(failed + fate), result)
        if name := plan.settings.ollama_name:
            server.create(name, folder / "ollama" / "Modelfile")
            console.say(f"Registered with Ollama. Try it with: ollama run {name}")
        if plan.settings.hub_repo:
            hub.push(plan.settings.hub_repo, folder, builds, lambda placed: card.card_text(subject, placed))
    return result


class _Exporter:
    def __init__(self, subject: Subject, plan: ExportPlan, folder: Path) -> None:
        self._subject = subject
        self._plan = plan
        self._folder = folder
        self._done: dict[str, Entry] = {}
        self.ledger = Ledger(folder)
        self.ledger.save()
        self._scratch = folder / ".partial"
        self._new_ollama = folder / ".partial-ollama"  # Not deeper, as the Modelfile's path to its weights is relative.
        self.clean()

    def clean(self) -> None:
        for path in (self._scratch, self._new_ollama):
            remove(path)

    @cached_property
    def _adapted(self) -> Adapted:
        return Adapted(self._subject.recipe.model)

    @cached_property
    def _reference(self) -> Reference:
        return reference_of(
            self._subject, lambda adapter: self._adapted.running(adapter), self._folder / "reference.safetensors"
        )

    def build(self) -> list[Entry]:
        presets, subject = self._plan.presets, self._subject
        for preset in presets:
            needs_gguf = preset.format == "ollama" and self._gguf.name not in self._done
            if not needs_gguf and (entry := self.ledger.current(preset.name, self._made_from(preset))):
                self._done[preset.name] = entry
        if wanted := [preset for preset in presets if preset.name not in self._done]:
            self._plan.require_disk(subject.recipe.model.name, self._folder, wanted)
            builder = Builder(subject, self._plan, self._reference, lambda: self._adapted, self._scratch)
            for preset in wanted:
                self._make(preset, builder)
        return [self._done[preset.name] for preset in presets]

    def recheck(self) -> list[Entry]:
        for preset in self._plan.presets:
            if not (self._folder / self._place(preset)).exists():
                raise InputError(f"There is no {self._folder / self._place(preset)} to check. Choose builds with --to.")
        for preset in self._plan.presets:
            path = self._folder / self._place(preset)
            known = next((old for old in self.ledger.builds if old["path"] == self._place(preset).as_posix()), {})
            self._record(preset, self._check(preset, path), path, known.get("merge_base"), kept=True, earlier=known)
        return list(self._done.values())

    def _make(self, preset: Preset, builder: Builder) -> None:
        path = self._new_ollama if preset.format == "ollama" else self._scratch / self._place(preset)
        if (gguf := self._gguf_under(preset)) is None:
            merge_base = builder.write(preset, path)
        elif gguf["ok"] is not False:
            builder.write_ollama(preset, self._folder / gguf["path"], path)
            merge_base = gguf["merge_base"]
        else:
            merge_base = None
        findings = self._check(preset, path) if self._plan.settings.check else Findings(notes=["The check is off."])
        if findings.ok is not False:
            target = self._folder / self._place(preset)
            target.parent.mkdir(exist_ok=True)
            publish(path, target)
            builder.moved(preset, path := target)
        self._record(preset, findings, path, merge_base, kept=findings.ok is not False)

    def _check(self, preset: Preset, path: Path) -> Findings:
        gguf = self._gguf_under(preset)
        if gguf and gguf["ok"] is False:
            return Findings(problems=[f"It needs {gguf['name']}, which failed."])
        console.say(f"Checking {preset.name}.")
        return check_build(preset, path, self._subject, self._reference, gguf)

    def _gguf_under(self, preset: Preset) -> Entry | None:
        return self._done[self._gguf.name] if preset.format == "ollama" else None

    def _record(
        self, preset: Preset, findings: Findings, path: Path, merge_base: Any, kept: bool, earlier: Entry | None = None
    ) -> None:
        """A build that was only checked again stays what it was made from."""
        place = self._place(preset).as_posix() if kept else None
        entry: Entry = {"name": preset.name, "format": preset.format, "path": place}
        entry |= ledger.describe(findings, path, self._reference.kl_base)
        judged = self._gguf if preset.format == "ollama" else preset
        entry |= {"max_kl": judged.max_kl, "merge_base": merge_base}
        entry |= {"model": self._subject.identity, "made_from": self._made_from(preset)}
        if earlier is not None:
            entry["made_from"] = earlier.get("made_from")
        self._done[preset.name] = entry
        self.ledger.record(entry)

    @property
    def _gguf(self) -> Preset:
        """The build under the Modelfile."""
        preset = self._plan.first("gguf")
        assert preset
        return preset

    def _place(self, preset: Preset) -> Path:
        return preset.place(self._subject.recipe.model.name)

    def _made_from(self, preset: Preset) -> str:
        subject = self._subject
        settings = self._plan.settings.model_dump(include={"merge_base", "check_tokens", "play"})
        parts: list[object] = [subject.identity, subject.prompts_from, preset, settings]
        if preset.format == "ollama":
            length = subject.recipe.model.max_length
            parts += [self._gguf, length, subject.temperature, subject.thinks, subject.chat.thinking]
        return fingerprint(*parts)
