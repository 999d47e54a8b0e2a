"""Makes builds in a hidden folder, checks each, and moves into place only those that do not fail."""

import math
import shlex
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from localrl import console
from localrl.errors import CheckError, InputError, RunError
from localrl.export import card, manifest
from localrl.export.builder import Builder
from localrl.export.check.in_transformers import check_folder
from localrl.export.check.in_vllm import can_run_vllm, check_in_vllm
from localrl.export.check.reference import Fidelity, Reference, reference_of
from localrl.export.check.result import CheckResult
from localrl.export.hub import Repository
from localrl.export.manifest import BuildEntry, Manifest, vllm_parsers
from localrl.export.ollama import server
from localrl.export.plan import ExportPlan
from localrl.export.presets import Preset
from localrl.export.source import ExportSource
from localrl.files import claimed, destination, fingerprint, remove


def export(
    source: ExportSource, plan: ExportPlan, folder: Path, check_only: bool = False, wait: bool = False
) -> dict[str, Any]:
    """Returns the entries of `check.json` that were asked for, under `builds`. Raises `CheckError` if any failed.

    With `wait`, it waits for another export that holds the folder.
    """
    plan.require_support(source.recipe.model.name, source.chat)
    waiting = partial(console.say, f"Waiting for the export that is using {folder}.") if wait else None
    with claimed(folder, manifest.NAME, "export", waiting):
        exporter = _Exporter(source, plan, folder)
        try:
            builds = exporter.recheck() if check_only else exporter.build()
            exporter.describe()
        finally:
            exporter.clean()
        result = {"path": str(folder), "builds": builds}
        if failed := [entry for entry in builds if entry["ok"] is False]:
            lines = [f"{entry['name']} failed the check. {' '.join(entry['problems'])}" for entry in failed]
            if not all(entry["path"] for entry in failed):
                lines.append("What failed was not kept. To keep it unchecked, add export.check=false.")
            raise CheckError("\n".join(lines), result)
        if name := plan.settings.ollama_name:
            _register(name, plan, folder)
            console.say(f"Registered with Ollama. {_way_to_run(source, name, folder)}")
        _push(source, plan, exporter.manifest, builds)
    return result


def _register(name: str, plan: ExportPlan, folder: Path) -> None:
    """The name is checked again, as someone may have taken it since the work began."""
    try:
        plan.require_ollama_name()
    except InputError as error:
        raise RunError(f"The builds are in {folder}, but were not registered. {error}") from None
    server.create(name, folder / "ollama" / "Modelfile")


def _push(source: ExportSource, plan: ExportPlan, local: Manifest, builds: list[BuildEntry]) -> None:
    """The repository is read again, as a night may have passed."""
    try:
        if plan.repository:
            repository = Repository(plan.repository.name, plan.settings.allow_public)
            repository.require_model(source.identity)
            edited = card.edited_card(local.folder)
            repository.push(local, builds, lambda placed: edited or card.card_text(source, placed, local.folder))
    except (InputError, RunError) as error:
        raise RunError(f"The builds are in {local.folder}, but pushing them failed. {error}") from None


def _way_to_run(source: ExportSource, name: str, folder: Path) -> str:
    if not source.engine or not source.engine.spec.harness_actions:
        return f"Try it with: ollama run {name}"
    command = ["localrl", "serve", server.users_address(), "--model", name]
    command += ["--recipe", source.recipe_name or str(folder)]
    return f"It calls the harness, so put that in front of it: {shlex.join(command)}"


class _Exporter:
    def __init__(self, source: ExportSource, plan: ExportPlan, folder: Path) -> None:
        self._source = source
        self._plan = plan
        self._folder = folder
        self._done: dict[str, BuildEntry] = {}
        self.manifest = Manifest(folder)
        self.manifest.adopt_files()
        self.manifest.save()
        self._scratch = folder / ".partial"
        self._new_ollama = folder / ".partial-ollama"  # Not deeper, as the Modelfile's path to its weights is relative.
        self.clean()

    def clean(self) -> None:
        for path in (self._scratch, self._new_ollama):
            remove(path)

    def describe(self) -> None:
        present = [entry for entry in self.manifest.builds if entry["path"] and entry["ok"] is not False]
        current = [entry for entry in present if entry["adapter_digest"] == self._source.identity]
        if stale := [entry["path"] for entry in present if entry not in current]:
            console.warn(f"These builds in {self._folder} are of an earlier adapter: {', '.join(stale)}.")
        if current:
            card.write_card(self._source, current, self.manifest, self._scratch)

    @cached_property
    def _reference(self) -> Reference:
        source = self._source
        return reference_of(source, lambda on: source.adapted.running(on), self._folder / "reference.safetensors")

    @cached_property
    def _builder(self) -> Builder:
        return Builder(self._source, self._plan, self._reference, self._scratch)

    def build(self) -> list[BuildEntry]:
        reusable = {preset.name: self._reusable(preset) for preset in self._plan.presets}
        missing = [preset for preset in self._plan.presets if not reusable[preset.name]]
        for preset in missing:
            destination(self._folder / self._place(preset), lambda _: None)
        self._plan.require_disk(self._source.recipe.model.name, self._folder, missing)
        for preset in self._plan.presets:
            entry, under = reusable[preset.name], self._plan.under(preset)
            if entry is None:
                self._make(preset)
            elif self._plan.settings.check and (self._needs_check(entry) or under in missing):
                self._check_in_place(preset)
            else:
                self._done[preset.name] = entry
        return list(self._done.values())

    def recheck(self) -> list[BuildEntry]:
        for preset in self._plan.presets:
            if not (self._folder / self._place(preset)).exists():
                raise InputError(f"There is no {self._folder / self._place(preset)} to check. Choose builds with --to.")
        for preset in self._plan.presets:
            self._check_in_place(preset)
        return list(self._done.values())

    def _reusable(self, preset: Preset) -> BuildEntry | None:
        entry = self.manifest.at(self._place(preset))
        if not entry or entry["made_from"] != self._made_from(preset) or entry["ok"] is False:
            return None
        is_whole = self.manifest.is_untouched(entry) or self.manifest.is_as_written(self._folder / entry["path"])
        return entry if is_whole else None

    def _needs_check(self, entry: BuildEntry) -> bool:
        settings, before = self._plan.settings, entry["checked_with"]
        same_prompts = (before["tokens"], before["data"]) == (settings.check_tokens, self._source.prompts_from)
        stricter = settings.enforce_kl and not before["enforce_kl"]
        is_unknown = entry["ok"] is None or not self.manifest.is_untouched(entry)
        return is_unknown or not same_prompts or stricter or settings.play not in (0, before["play"])

    def _make(self, preset: Preset) -> None:
        home, gguf = self._folder / self._place(preset), self._gguf_under(preset)
        path = self._new_ollama if gguf else self._scratch / self._place(preset)
        merge_base = gguf["merge_base"] if gguf else self._builder.write(preset, path)
        if gguf and gguf["ok"] is not False:
            self._builder.write_ollama(preset, self._folder / gguf["path"], path)
        result = self._check(preset, path) if self._plan.settings.check else CheckResult(notes=["The check is off."])
        if result.ok is not False:
            self.manifest.place(path, home)
            self._builder.moved(preset, path := home)
            if self._plan.settings.check and len(manifest.files_of(home)) > len(self.manifest.written(home)):
                result = self._check(preset, home)  # A runtime may read a file that was added.
        origin = {"merge_base": merge_base, "made_from": self._made_from(preset)}
        self._record(preset, result, path, origin | ({} if path == home else {"path": None}))

    def _check_in_place(self, preset: Preset) -> None:
        path, known = self._folder / self._place(preset), self.manifest.at(self._place(preset))
        origin = {key: known[key] if known else None for key in ("merge_base", "made_from")}
        edited = not known or known["edited"] or not self.manifest.is_untouched(known)
        self._record(preset, self._check(preset, path), path, origin | {"edited": edited})

    def _check(self, preset: Preset, path: Path) -> CheckResult:
        gguf = self._gguf_under(preset)
        if gguf and gguf["ok"] is False:
            return CheckResult(problems=[f"It needs {gguf['name']}, which failed."])
        console.say(f"Checking {preset.name}.")
        source, reference = self._source, self._reference
        max_kl_share = preset.max_kl_share if source.settings.enforce_kl else math.inf
        if preset.format == "gguf":  # These two import llama.cpp, which is an extra.
            from localrl.export.check.in_llama_cpp import check_gguf

            return check_gguf(path, source, reference, max_kl_share)
        if gguf:  # A Modelfile has the figures of the build under it.
            from localrl.export.check.in_ollama import check_ollama

            result = check_ollama(path, path.parent / gguf["path"], source, reference.probes, self._scratch)
            return replace(result, fidelity=Fidelity(gguf["kl"], gguf["top1"], gguf["stopping"]))
        result = check_folder(path, source, reference, max_kl_share)
        if preset.format == "fp8" and result.ok and can_run_vllm():
            check_in_vllm(path, reference, max_kl_share, result)
        return result

    def _record(self, preset: Preset, result: CheckResult, path: Path, origin: BuildEntry) -> None:
        settings, under, reference = self._plan.settings, self._plan.under(preset), self._reference
        self._done[preset.name] = entry = {
            "name": preset.name,
            "format": preset.format,
            "path": self._place(preset).as_posix(),
            "bytes": sum(file.stat().st_size for file in manifest.files_of(path)),
            "ok": result.ok,
            **(asdict(result.fidelity) if result.fidelity else dict.fromkeys(("kl", "top1", "stopping"))),
            "kl_base": reference.kl_base,
            "max_kl_share": (under or preset).max_kl_share,
            "places": len(reference.tokens),
            **{key: getattr(result, key) for key in ("runtime", "problems", "notes", "play")},
            **vllm_parsers(self._source.chat, self._source.offers_thinking(reference.probes)),
            "preset": preset.model_dump(exclude_unset=True),
            "gguf": under.name if under else None,
            "adapter_digest": self._source.identity,
            "checked_with": {
                "tokens": settings.check_tokens,
                "data": self._source.prompts_from,
                "play": settings.play,
                "enforce_kl": settings.enforce_kl,
            },
            "stamp": manifest.stamp(path),
            "edited": False,
            **origin,
        }
        self.manifest.record(entry)

    def _gguf_under(self, preset: Preset) -> BuildEntry | None:
        return self._done[under.name] if (under := self._plan.under(preset)) else None

    def _place(self, preset: Preset) -> Path:
        return preset.place(self._source.recipe.model.name)

    def _made_from(self, preset: Preset) -> str:
        source = self._source
        parts: list[object] = [source.identity, source.base, preset, self._plan.settings.merge_base]
        parts += [source.temperature, source.thinks, source.chat.thinking, bool(source.engine)]
        if under := self._plan.under(preset):
            parts += [under, source.max_length, source.system]
        return fingerprint(*parts)
