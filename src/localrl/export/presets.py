"""Export presets: a small YAML file for each build, bundled or the user's own."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from localrl.errors import InputError, suggest
from localrl.files import read_text
from localrl.recipe import yaml_io
from localrl.recipe.export import ExportSettings
from localrl.recipe.lookup import bundled, find
from localrl.recipe.section import Section

GgufType = Literal["f16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "q3_k_l", "q3_k_m", "q2_k"]
Parameter = bool | int | float | str | list[str]
_KEYS = {
    "merged": ("bits", "max_kl_share"),
    "gguf": ("bits", "max_kl_share", "type"),
    "fp8": ("bits", "max_kl_share"),
    "ollama": ("template", "parameters"),
}


class Preset(Section):
    """The format and the limits of one build."""

    format: Literal["merged", "gguf", "fp8", "ollama"]
    type: GgufType = "q8_0"
    bits: float = Field(16, gt=0)
    """For each weight, to estimate the size."""
    max_kl_share: float = Field(0.1, gt=0, lt=1)
    """The KL limit, as a share of the base model's KL from the trained model."""
    template: str | None = None
    """In the file, a path. Once loaded, the text that it holds."""
    parameters: dict[str, Parameter] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"gguf-{self.type}" if self.format == "gguf" else self.format

    def place(self, model: str) -> Path:
        """Where the build stands in an export folder."""
        return Path("gguf", f"{plain_name(model)}-{self.type}.gguf") if self.format == "gguf" else Path(self.format)

    @model_validator(mode="after")
    def _fits_format(self) -> Self:
        if unused := self.model_fields_set - {"format", *_KEYS[self.format]}:
            raise ValueError(f"{min(unused)} does not apply to the {self.format} format")
        for name, value in self.parameters.items():
            texts = value if isinstance(value, list) else [str(value)]
            if not re.fullmatch(r"[a-z_]+", name) or any(re.search(r'["\r\n]', text) for text in texts):
                raise ValueError(f"a Modelfile cannot hold the parameter {name!r}: no quotes or line breaks")
        return self


def plain_name(model: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(model).name, flags=re.ASCII).strip("-.") or "model"


def load_presets(settings: ExportSettings, earlier: Sequence[Preset] = ()) -> list[Preset]:
    """`earlier`, or else those of `export.to`. Ollama comes last, after the GGUF build that it needs."""
    presets: dict[str, Preset] = {}
    for preset in earlier or map(_load, settings.to):
        if presets.setdefault(preset.name, preset) != preset:
            raise InputError(f"export.to names two different presets for the {preset.name} build.")
    ollama = presets.pop("ollama", None)
    if settings.ollama_name and not ollama:
        ollama = _load("ollama")
    ordered = list(presets.values())
    if ollama and not any(preset.format == "gguf" for preset in ordered):
        ordered.append(_load("gguf"))
    return [*ordered, ollama] if ollama else ordered


def _load(name: str) -> Preset:
    # Before any path, as `fp8` and `gguf` are also the names of folders that an export makes.
    path = bundled("export").get("q8_0" if name.lower() == "gguf" else name.lower()) or find("export", name)
    raw = yaml_io.read(path)
    try:
        preset = Preset.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        if first["type"] == "extra_forbidden":
            raise InputError(f"{path}: unknown key '{key}'. {suggest(key, Preset.model_fields)}") from None
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{path} is not an export preset. {f'{key}: ' if key else ''}{cause}.") from None
    if preset.template is None:
        return preset
    template = read_text(path.parent / Path(preset.template).expanduser())
    if '"""' in template:
        raise InputError(
            f'{preset.template} holds three quotes in a row, which end a Modelfile\'s template. Use "\\x22".'
        )
    return preset.model_copy(update={"template": template})
