"""What makes two recipes the same run."""

import hashlib
from pathlib import Path
from typing import Any

from localrl.recipe.paths import path_settings
from localrl.recipe.schema import Recipe

_PACING = (
    "model.token_budget",
    "model.gradient_checkpointing",
    "model.share_prefixes",
    "agent.parallel",
    "env.data",
    "env.workers",
    "env.timeout",
    "sft.checkpoint_every",
    "sft.teacher.timeout",
    "sft.teacher.api_key_env",
    "grpo.checkpoint_every",
)


def identity(recipe: Recipe) -> dict[str, Any]:
    """The settings by dotted key. Files stand as digests, so that editing one is a change and moving it is not."""
    raw = recipe.model_dump()
    for setting in path_settings(raw):
        if setting.is_file:
            setting.set(_digest(Path(setting.value)))
        elif setting.key == "model.adapter":
            setting.set(_digest(Path(setting.value, "adapter_model.safetensors")))
    return _flatten(raw, "")


def changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))


def affects_training(key: str) -> bool:
    return key not in _PACING and key.split(".")[0] not in ("eval", "export")


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return f"content {hashlib.file_digest(stream, 'sha256').hexdigest()[:16]}"


def _flatten(section: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in section.items():
        flat.update(_flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value})
    return flat
