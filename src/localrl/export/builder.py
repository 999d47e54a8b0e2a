"""Writes builds into a scratch folder. The merge and the 16-bit GGUF file, which others start from, are made once."""

from pathlib import Path
from typing import Any

from localrl import console
from localrl.export import converter, defaults
from localrl.export.check.reference import Reference
from localrl.export.fp8 import write_fp8
from localrl.export.manifest import files_of
from localrl.export.merge import write_merged
from localrl.export.ollama.modelfile import modelfile
from localrl.export.plan import ExportPlan
from localrl.export.presets import Parameter, Preset, plain_name
from localrl.export.source import ExportSource
from localrl.export.vocabulary import complete_vocabulary
from localrl.files import write_text


class Builder:
    """Writes the builds of one export."""

    def __init__(self, source: ExportSource, plan: ExportPlan, reference: Reference, scratch: Path) -> None:
        self._source = source
        self._plan = plan
        self._reference = reference
        self._scratch = scratch
        self._built: dict[str, Path] = {}
        self._merge_base: dict[str, Any] = {}
        self._merged_files: list[str] = []
        scratch.mkdir(exist_ok=True)

    def write(self, preset: Preset, path: Path) -> dict[str, Any]:
        """Returns the record of the merge base."""
        if preset.format == "fp8":
            with defaults.own_files(self._merged(), self._merged_files) as merged:
                write_fp8(merged, path)
        elif preset.format == "merged":
            self._merged()
        elif preset.type == "f16":
            self._f16()
        else:
            f16 = self._f16()
            console.say(f"Quantizing to {preset.type}.")
            converter.quantize(f16, path, preset.type)
        return self._merge_base

    def write_ollama(self, preset: Preset, weights: Path, folder: Path) -> None:
        from localrl.models.gguf import added_bos

        source = self._source
        thinks = source.offers_thinking(self._reference.probes)
        parameters: dict[str, Parameter] = {"num_ctx": source.max_length, "temperature": source.temperature}
        text = modelfile(weights.name, source.chat, preset, thinks, added_bos(weights), parameters, source.system)
        write_text(folder / "Modelfile", text)

    def moved(self, preset: Preset, path: Path) -> None:
        self._built[preset.name] = path

    def _merged(self) -> Path:
        if "merged" not in self._built:
            source, path = self._source, self._scratch / "merged"
            self._merge_base = write_merged(source, self._reference, path)
            self._merged_files = [file.relative_to(path).as_posix() for file in files_of(path)]
            self._built["merged"] = path
        return self._built["merged"]

    def _f16(self) -> Path:
        if "gguf-f16" not in self._built:
            assert self._plan.converter
            model = self._source.recipe.model.name
            path = self._scratch / Preset(format="gguf", type="f16").place(model)
            with defaults.own_files(self._merged(), self._merged_files) as merged:
                console.say("Converting to GGUF.")
                defaults.fit_to_llama_cpp(merged, self._source.offers_thinking(self._reference.probes))
                complete_vocabulary(merged, model, self._source.chat)
                converter.convert(self._plan.converter, merged, path, plain_name(model))
            self._built["gguf-f16"] = path
        return self._built["gguf-f16"]
