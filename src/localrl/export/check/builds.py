"""Hands each build to the runtime that it is for."""

import math
from dataclasses import replace
from pathlib import Path

from localrl.export.check.in_transformers import check_folder
from localrl.export.check.in_vllm import can_run_vllm, check_in_vllm
from localrl.export.check.reference import Fidelity, Reference
from localrl.export.check.result import CheckResult
from localrl.export.manifest import BuildEntry
from localrl.export.presets import Preset
from localrl.export.source import ExportSource


def check_build(
    preset: Preset, path: Path, source: ExportSource, reference: Reference, gguf: BuildEntry | None, scratch: Path
) -> CheckResult:
    """`gguf` is the build under a Modelfile, whose figures are the Modelfile's too."""
    max_kl_share = preset.max_kl_share if source.settings.enforce_kl else math.inf
    if preset.format == "gguf":  # These two import llama.cpp, which is an extra.
        from localrl.export.check.in_llama_cpp import check_gguf

        return check_gguf(path, source, reference, max_kl_share)
    if preset.format == "ollama":
        from localrl.export.check.in_ollama import check_ollama

        assert gguf
        result = check_ollama(path, path.parent / gguf["path"], source, reference.probes, scratch)
        return replace(result, fidelity=Fidelity(gguf["kl"], gguf["top1"], gguf["stopping"]))
    result = check_folder(path, source, reference, max_kl_share)
    if preset.format == "fp8" and result.ok and can_run_vllm():
        check_in_vllm(path, reference, max_kl_share, result)
    return result
