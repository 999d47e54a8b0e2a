"""Plans an export, and finds what would make it fail before any weight is read or any training starts."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from localrl.chat.format import ChatFormat
from localrl.errors import InputError
from localrl.export.converter import find_converter, require_architecture
from localrl.export.hub import Repository
from localrl.export.ollama.server import require_registrable
from localrl.export.ollama.template import go_template
from localrl.export.presets import Preset, load_presets
from localrl.files import free_bytes
from localrl.models.source import has_experts
from localrl.recipe.export import ExportSettings

_SPARE = 1.05


def working_bits(presets: Sequence[Preset]) -> dict[str, float]:
    """The disk that each weight takes while builds are made, by file."""
    bits = {preset.name: preset.bits for preset in presets if preset.format != "ollama"}
    bits |= {"merged": 16} if bits else {}
    return bits | ({"gguf-f16": 16} if any(preset.format == "gguf" for preset in presets) else {})


def require_mergeable(model: str) -> None:
    if has_experts(model):
        raise InputError(f"{model} is a mixture of experts, which localrl cannot merge. In a run, set export=null.")


class ExportPlan:
    """The builds to make and where they go. Creating it checks the converter, Ollama and the hub."""

    def __init__(self, settings: ExportSettings, earlier: Sequence[Preset] = ()) -> None:
        self.settings = settings
        self.presets = load_presets(settings, earlier)
        self.converter = find_converter(settings.converter) if self.first("gguf") else None
        self.require_ollama_name()
        self.repository = Repository(settings.hub_repo, settings.allow_public) if settings.hub_repo else None
        """The one to push to, as it was before the work began."""

    def require_ollama_name(self) -> None:
        if self.settings.ollama_name and (ollama := self.first("ollama")):
            require_registrable(self.settings.ollama_name, ollama.template)

    def first(self, build_format: str) -> Preset | None:
        return next((preset for preset in self.presets if preset.format == build_format), None)

    def under(self, preset: Preset) -> Preset | None:
        """The GGUF build under a Modelfile."""
        return self.first("gguf") if preset.format == "ollama" else None

    def require_support(self, model: str, chat: ChatFormat) -> None:
        require_mergeable(model)
        if self.converter:
            require_architecture(self.converter, model)
        if (ollama := self.first("ollama")) and ollama.template is None:
            go_template(chat, chat.thinking, bos="")

    def require_disk(self, model: str, folder: Path, presets: Sequence[Preset]) -> None:
        """New builds stand beside the old ones until they have passed."""
        from localrl.models.streamed import parameter_count, text_config

        bits = working_bits(presets)
        if (gguf := self.first("gguf")) and self.first("ollama") in presets and shutil.which("ollama"):
            bits["Ollama's copy"] = gguf.bits
        count = parameter_count(text_config(model))
        needed = _SPARE * count * sum(bits.values()) / 8
        free = free_bytes(folder)
        if needed > free:
            parts = ", ".join(f"{name} {count * size / 8e9:.1f}" for name, size in bits.items())
            raise InputError(
                f"The export needs {needed / 1e9:.1f} GB of disk while it works ({parts}), and {folder} has "
                f"{free / 1e9:.1f} GB free. Free some space, ask for fewer builds, or name another disk with --out."
            )
