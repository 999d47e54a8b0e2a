"""Says what a name on the command line points at, and finds the recipe and the experience that belong to it.

A recipe can name code to run, addresses to call and keys to send. So only a recipe file or a run is trusted with those.
An export may have been downloaded, and gives nothing but plain settings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from localrl.errors import InputError
from localrl.files import read_json
from localrl.models.source import is_adapter, open_text_config, trained_with
from localrl.recipe.exported import exported_recipe
from localrl.recipe.loading import is_overridden, read_raw
from localrl.recipe.lookup import find
from localrl.recipe.stages import TRAINING_STAGES
from localrl.runs.folder import ROUNDS, ROUNDS_FORMAT, RunFolder

_DEEPEST = 5
"""As in RUN/sft/adapter/export/gguf/FILE."""
_HARNESS = Path("harness", "recipe.yaml")


@dataclass(frozen=True)
class Target:
    """What a command is pointed at: a path, a hub name or an address. `model` and `api_key_env` are an endpoint's."""

    name: str
    model: str | None = None
    api_key_env: str | None = None

    @cached_property
    def path(self) -> Path:
        return Path(self.name).expanduser().resolve()

    @property
    def model_name(self) -> str:
        """As `model.name` has it: a folder's absolute path, or a hub name."""
        return str(self.path) if self.path.exists() else self.name

    @cached_property
    def kind(self) -> Literal["endpoint", "run", "gguf", "export", "adapter", "model"]:
        if "://" in self.name:
            return "endpoint"
        if self.run and self.run.path == self.path:
            return "run"
        if self.path.is_file() or self.path.suffix == ".gguf":
            return "gguf"
        if (self.path / "check.json").is_file():
            return "export"
        return "adapter" if is_adapter(self.path) else "model"

    @property
    def runs_here(self) -> bool:
        """Whether transformers runs it, and not an endpoint or llama.cpp."""
        return self.kind not in ("endpoint", "gguf")

    @cached_property
    def run(self) -> RunFolder | None:
        """The run that it is, or that wrote it. An export is never trusted as a run, whatever files it has."""
        made_by_a_run = (*TRAINING_STAGES, "export")
        for folder in self._upward():
            if RunFolder(folder).exists() and (
                folder == self.path or self.path.relative_to(folder).parts[0] in made_by_a_run
            ):
                marks = (folder / _HARNESS, *(above / _HARNESS.with_name("prompts.json") for above in folder.parents))
                return None if any(map(Path.is_file, marks)) else RunFolder(folder)
        return None

    @property
    def verifier(self) -> Path | None:
        """The adapter of its run's distilled verifier."""
        return self.run.adapter("verifier") if self.run and self.run.adapter("verifier").is_dir() else None

    def recipe(self) -> dict[str, Any] | None:
        """The recipe of the run or the export that it is in, with the experience that belongs to its weights."""
        if self.run:
            raw = read_raw(self.run.recipe)
            if experience := self._experience(self.run):
                raw["harness"]["experience_file"] = str(experience.absolute())
            return raw
        export = next((folder for folder in self._upward() if (folder / _HARNESS).is_file()), None)
        return exported_recipe(export / _HARNESS) if export else None

    def _experience(self, run: RunFolder) -> Path | None:
        """A build's, a checkpoint's or a stage's own. The run as a whole has that of its last stage."""
        inside = [folder for folder in self._upward() if run.path in folder.parents]
        nearest = (folder / name for folder in inside for name in ("harness/experience.json", "experience.json"))
        return next(filter(Path.is_file, (*nearest, *map(run.experience, run.trained_stages()[-1:]))), None)

    def _upward(self) -> list[Path]:
        return [self.path, *self.path.parents[:_DEEPEST]] if self.path.exists() else []


def resolve_target(name: str | Path, model: str | None = None, api_key_env: str | None = None) -> Target:
    """An address may name its model after a `#`. The folder of `localrl improve` stands for its best run."""
    if (target := Target(str(name))).kind == "endpoint":
        address, _, named = target.name.partition("#")
        return Target(address, model or named or None, api_key_env)
    if model or api_key_env:
        raise InputError(f"--model and --api-key-env are for an endpoint, and {name} is not an address.")
    if not (target.path / ROUNDS).is_file():
        return target
    if (best := read_json(target.path / ROUNDS, ROUNDS_FORMAT).get("best")) is None:
        raise InputError(f"{target.path} has no model yet. Resume it first.")
    return Target(str(target.path / str(best)))


def named_recipe(name: str) -> dict[str, Any]:
    """What `--recipe` names: a recipe, or that of a run or an export."""
    target = resolve_target(name)
    is_ours = RunFolder(target.path).exists() or (target.path / _HARNESS).is_file()
    return (target.recipe() if is_ours else None) or read_raw(find("recipes", name), trained=True)


def require_known_base(path: Path, base: str, overrides: Sequence[str]) -> None:
    """If `path` is an adapter, it or the overrides must say how its base was loaded."""
    if (
        is_adapter(path)
        and not is_overridden(overrides, "model.quantization")
        and "quantization" not in trained_with(path)
    ):
        require_quantized_base(path, base)


def require_quantized_base(adapter: Path, base: str) -> None:
    """Only a base that is stored quantized leaves no doubt. A wrong guess would fool the export check too."""
    open_text_config(base)
    from localrl.models.streamed import text_config

    if not getattr(text_config(base), "quantization_config", None):
        raise InputError(
            f"{adapter} does not say how its base was loaded in training. Add model.quantization=nf4 if that was in "
            "4 bits (QLoRA), or else model.quantization=none."
        )


def run_elsewhere(model: dict[str, Any]) -> dict[str, Any]:
    """What is left of a `model` section where an endpoint or llama.cpp runs the model."""
    return {key: value for key, value in model.items() if key == "max_length"} | {"name": "served"}


def with_model(section: dict[str, Any], name: str, **changes: Any) -> dict[str, Any]:
    """A `model` section for the model `name`. A chat template that it names is for its own model alone."""
    return section | {"name": name} | changes | ({} if section.get("name") == name else {"chat_template": None})


def require_gguf(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"The file {path} does not exist.")
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file. Name one, or a run, an adapter, a model or an endpoint.")
