"""`summary.json`: what each stage of a run has recorded."""

from dataclasses import dataclass, field, fields
from importlib import metadata
from typing import Any

_LIBRARIES = ("localrl", "torch", "transformers", "trl", "peft", "bitsandbytes")
_EXTRAS = ("llama-cpp-python", "alfworld", "unsloth", "unsloth_zoo", "vllm", "vllm-bnb-plugin")


@dataclass
class Summary:
    """The results of a run so far. A part that is None has not been recorded, and is left out of the file."""

    format: int
    versions: dict[str, str] | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    eval: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Scores by model. `eval_settings` has the settings that they were measured with."""
    backend: dict[str, Any] | None = None
    base: dict[str, Any] | None = None
    validation: dict[str, dict[str, Any]] | None = None
    distill: dict[str, float] | None = None
    grpo: dict[str, int] | None = None
    verifier: dict[str, Any] | None = None
    eval_settings: dict[str, Any] | None = None
    comparison: dict[str, Any] | None = None
    export: dict[str, Any] | None = None
    error: str | None = None
    """Why the run stopped. It is cleared when the run is started again."""
    unknown: dict[str, Any] = field(default_factory=dict)
    """What another release wrote, which is kept as it is."""

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Summary":
        names = {one.name for one in fields(cls)} - {"unknown"}
        known = {key: value for key, value in stored.items() if key in names and value is not None}
        return cls(**known, unknown={key: value for key, value in stored.items() if key not in known})

    def as_dict(self) -> dict[str, Any]:
        known = {key: value for key, value in vars(self).items() if key != "unknown" and value is not None}
        return known | {key: value for key, value in self.unknown.items() if key not in known}


def versions() -> dict[str, str]:
    return {name: found.version for name in _LIBRARIES + _EXTRAS for found in metadata.distributions(name=name)}
