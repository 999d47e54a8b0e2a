"""Makes builds in a hidden folder, checks each, and moves into place only those that do not fail."""

import shutil
from dataclasses import asdict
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
from localrl.export.subject import Subject
from localrl.files import claimed, fingerprint, publish, remove


def export(subject: Subject, plan: ExportPlan, folder: Path, check_only: bool = False) -> dict[str, Any]:
    """Returns the entries of `check.json` that were asked for, under `builds`. Raises `CheckError` if any failed."""
    plan.require_support(subject.recipe.model.name, subject.chat)
    with claimed(folder, ledger.NAME, "export"):
        exporter = _Exporter(subject, plan, folder)
        try:
            builds = exporter.recheck() if check_only else exporter.build()
        finally:
            exporter.clean()
        present = [entry for entry in exporter.ledger.builds if entry["path"] and entry["ok"] is not False]
        current = [entry for entry in present if entry["adapter_digest"] == subject.identity]
        if stale := [entry["path"] for entry in present if entry not in current]:
            console.warn(f"These builds in {folder} are of an earlier adapter: {', '.join(stale)}.")
        if current:
            card.write_card(subject, current, folder)
        result = {"path": str(folder), "builds": builds}
        if failed := [entry for entry in builds if entry["ok"] is False]:
            lines = [f"{entry['name']} failed the check. {' '.join(entry['problems'])}" for entry in failed]
            if not all(entry["path"] for entry in failed):
                lines.append("What failed was not kept. To keep it unchecked, add export.check=false.")
            raise CheckError("\n".join(lines), result)
        if name := plan.settings.ollama_name:
            server.create(name, folder / "ollama" / "Modelfile")
            console.say(f"Registered with Ollama. Try it with: ollama run {name}")
        if repo := plan.settings.hub_repo:
            hub.push(repo, folder, builds, lambda placed: card.edited_card(folder) or card.card_text(subject, placed))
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
        path = self._folder / "reference.safetensors"
        return reference_of(self._subject, lambda adapter: self._adapted.running(adapter), path)

    @cached_property
    def _builder(self) -> Builder:
        return Builder(self._subject, self._plan, self._reference, lambda: self._adapted, self._scratch)

    def build(self) -> list[Entry]:
        reusable = {preset.name: self._reusable(preset) for preset in self._plan.presets}
        missing = [preset for preset in self._plan.presets if not reusable[preset.name]]
        self._plan.require_disk(self._subject.recipe.model.name, self._folder, missing)
        for preset in self._plan.presets:
            entry, under = reusable[preset.name], self._plan.under(preset)
            if entry is None:
                self._make(preset)
            elif self._plan.settings.check and (self._needs_check(entry) or under in missing):
                self._check_in_place(preset)
            else:
                self._done[preset.name] = entry
        return list(self._done.values())

    def recheck(self) -> list[Entry]:
        for preset in self._plan.presets:
            if not (self._folder / self._place(preset)).exists():
                raise InputError(f"There is no {self._folder / self._place(preset)} to check. Choose builds with --to.")
        for preset in self._plan.presets:
            self._check_in_place(preset)
        return list(self._done.values())

    def _reusable(self, preset: Preset) -> Entry | None:
        entry = self.ledger.at(self._place(preset))
        same = entry and entry["made_from"] == self._made_from(preset) and self.ledger.is_untouched(entry)
        return entry if entry and same and entry["ok"] is not False else None

    def _needs_check(self, entry: Entry) -> bool:
        settings, before = self._plan.settings, entry["checked_with"]
        same_prompts = (before["tokens"], before["data"]) == (settings.check_tokens, self._subject.prompts_from)
        stricter = settings.enforce_kl and not before["enforce_kl"]
        return entry["ok"] is None or not same_prompts or stricter or settings.play not in (0, before["play"])

    def _make(self, preset: Preset) -> None:
        place, gguf = self._place(preset), self._gguf_under(preset)
        path = self._new_ollama if gguf else self._scratch / place
        merge_base = gguf["merge_base"] if gguf else self._builder.write(preset, path)
        if gguf and gguf["ok"] is not False:
            self._builder.write_ollama(preset, self._folder / gguf["path"], path)
        findings = self._check(preset, path) if self._plan.settings.check else Findings(notes=["The check is off."])
        if findings.ok is not False:
            self._save_edits(place)
            (self._folder / place).parent.mkdir(exist_ok=True)
            publish(path, self._folder / place)
            path = self._folder / place
            self._builder.moved(preset, path)
        origin = {"merge_base": merge_base, "made_from": self._made_from(preset)}
        self._record(preset, findings, path, origin | ({"path": None} if findings.ok is False else {}))

    def _save_edits(self, place: Path) -> None:
        entry, modelfile = self.ledger.at(place), self._folder / place / "Modelfile"
        if entry and modelfile.is_file() and (entry["edited"] or not self.ledger.is_untouched(entry)):
            saved = shutil.copyfile(modelfile, self._folder / "Modelfile.edited")
            console.warn(f"The Modelfile had been edited. That one is now {saved}.")

    def _check_in_place(self, preset: Preset) -> None:
        path, known = self._folder / self._place(preset), self.ledger.at(self._place(preset))
        origin = {key: known[key] if known else None for key in ("merge_base", "made_from")}
        edited = not known or known["edited"] or not self.ledger.is_untouched(known)
        self._record(preset, self._check(preset, path), path, origin | {"edited": edited})

    def _check(self, preset: Preset, path: Path) -> Findings:
        gguf = self._gguf_under(preset)
        if gguf and gguf["ok"] is False:
            return Findings(problems=[f"It needs {gguf['name']}, which failed."])
        console.say(f"Checking {preset.name}.")
        return check_build(preset, path, self._subject, self._reference, gguf, self._scratch)

    def _record(self, preset: Preset, findings: Findings, path: Path, origin: Entry) -> None:
        settings, under, reference = self._plan.settings, self._plan.under(preset), self._reference
        self._done[preset.name] = entry = {
            "name": preset.name,
            "format": preset.format,
            "path": self._place(preset).as_posix(),
            "bytes": sum(file.stat().st_size for file in ledger.files_of(path)),
            "ok": findings.ok,
            **(asdict(findings.fidelity) if findings.fidelity else dict.fromkeys(("kl", "top1", "stopping"))),
            "kl_base": reference.kl_base,
            "max_kl_share": (under or preset).max_kl_share,
            "places": len(reference.tokens),
            **{key: getattr(findings, key) for key in ("runtime", "problems", "notes", "play")},
            "preset": preset.model_dump(exclude_unset=True),
            "gguf": under.name if under else None,
            "adapter_digest": self._subject.identity,
            "checked_with": {
                "tokens": settings.check_tokens,
                "data": self._subject.prompts_from,
                "play": settings.play,
                "enforce_kl": settings.enforce_kl,
            },
            "stamp": ledger.stamp(path),
            "edited": False,
            **origin,
        }
        self.ledger.record(entry)

    def _gguf_under(self, preset: Preset) -> Entry | None:
        return self._done[under.name] if (under := self._plan.under(preset)) else None

    def _place(self, preset: Preset) -> Path:
        return preset.place(self._subject.recipe.model.name)

    def _made_from(self, preset: Preset) -> str:
        subject = self._subject
        parts: list[object] = [subject.identity, subject.base, preset, self._plan.settings.merge_base]
        if under := self._plan.under(preset):
            parts += [
                under,
                subject.recipe.model.max_length,
                subject.temperature,
                subject.thinks,
                subject.chat.thinking,
            ]
        return fingerprint(*parts)
